"""From settings to a runner with its model loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog
import torch

from outrider.errors import UserError
from outrider.protocol.settings import Settings
from outrider.worker.kernels.interface import Kernels
from outrider.worker.layers import Scope
from outrider.worker.layout import Shape
from outrider.worker.models import MODELS
from outrider.worker.runner import Runner
from outrider.worker.state import new_state
from outrider.worker.transfers import transfers_for
from outrider.worker.weights import CheckpointWeights, DummyWeights, Weights

# What cuBLAS, hipBLAS and the drivers say when they, rather than torch, run out.
_SHORTAGES = ("out of memory", "STATUS_ALLOC_FAILED")

log = structlog.get_logger()


def load_runner(settings: Settings, kernels: Kernels) -> Runner:
    with _needing_memory(settings, "the weights and KV", "--max-total-tokens, --context-length"):
        runner = _build(settings, kernels)
    prepare = _prepare_cpu if kernels.device.type == "cpu" else _prepare_gpu
    prepare(runner, settings)
    return runner


def _build(settings: Settings, kernels: Kernels) -> Runner:
    dtype = getattr(torch, settings.dtype)
    weights: Weights = (
        DummyWeights(dtype, kernels.device)
        if settings.load_format == "dummy"
        else CheckpointWeights(Path(settings.model_folder), dtype)
    )
    positions = min(settings.context_length, settings.max_total_tokens)
    cache_slots = settings.max_total_tokens + settings.page_size  # With page 0.
    scope = Scope(kernels, weights, cache_slots, getattr(torch, settings.kv_cache_dtype), positions)
    model = MODELS[settings.model.architecture](scope, settings.model)
    slots = settings.max_running_requests + 1  # With slot 0.
    state = new_state(slots, positions, settings.page_size, kernels.device)
    return Runner(model, kernels, state, transfers_for(kernels.device), dp_group=0)


def _prepare_cpu(runner: Runner, settings: Settings) -> None:
    """Recording one size shows whether it can be done; the rest wait for their use."""
    for rows in settings.cuda_graph_bs[:1]:
        runner.record(Shape.decode(rows))


def _prepare_gpu(runner: Runner, settings: Settings) -> None:
    """Compiling and capturing stall the device, and may not fit, so all of it comes first."""
    log.info("Compiling kernels and capturing graphs", graphs=len(settings.cuda_graph_bs))
    with _needing_memory(settings, "graphs", "--cuda-graph-max-bs, or use --disable-cuda-graph"):
        for size in reversed(settings.cuda_graph_bs):  # Smaller ones reuse the largest's memory.
            runner.record(Shape.decode(size))
    rows = settings.max_running_requests
    chunk = min(settings.chunked_prefill_size, settings.max_total_tokens)
    with _needing_memory(settings, "a full step", "--chunked-prefill-size, --max-running-requests"):
        runner.rehearse(Shape(rows, chunk + rows, rows, widest=chunk))
        runner.rehearse_replays()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # A kernel's fault shows now, and not in the first request.


@contextmanager
def _needing_memory(settings: Settings, purpose: str, flags: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not any(
            words in str(error) for words in _SHORTAGES
        ):
            raise
        raise UserError(
            f"out of memory for {purpose}: lower --mem-fraction-static "
            f"(now {settings.mem_fraction_static}), {flags}"
        ) from None
