"""From settings to a runner with its model loaded."""

from pathlib import Path

import torch

from outrider.protocol.settings import Settings
from outrider.worker.kernels.interface import Kernels
from outrider.worker.layers import Scope
from outrider.worker.layout import Shape
from outrider.worker.models import MODELS
from outrider.worker.runner import Runner
from outrider.worker.state import new_state
from outrider.worker.transfers import transfers_for
from outrider.worker.weights import CheckpointWeights, DummyWeights, Weights


def load_runner(settings: Settings, kernels: Kernels) -> Runner:
    dtype = getattr(torch, settings.dtype)
    weights: Weights = (
        DummyWeights(dtype)
        if settings.load_format == "dummy"
        else CheckpointWeights(Path(settings.model_folder), dtype)
    )
    positions = min(settings.context_length, settings.max_total_tokens)
    cache_slots = settings.max_total_tokens + settings.page_size  # With page 0.
    scope = Scope(kernels, weights, cache_slots, getattr(torch, settings.kv_cache_dtype), positions)
    model = MODELS[settings.model.architecture](scope, settings.model)
    slots = settings.max_running_requests + 1  # With slot 0.
    state = new_state(slots, positions, settings.page_size, kernels.device)
    runner = Runner(model, kernels, state, transfers_for(kernels.device), dp_group=0)
    # Recording one size now shows at start-up whether it can be done; the rest wait for their use.
    for rows in settings.cuda_graph_bs[:1]:
        runner.record(Shape.decode(rows))
    return runner
