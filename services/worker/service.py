"""The worker process: plans in, results out."""

import time
from collections import deque
from typing import NoReturn

import structlog
import torch
import zmq

from outrider.launch.contract import ServiceContext
from outrider.protocol.codec import ProtocolError
from outrider.protocol.control import Capacity, Ready
from outrider.protocol.sockets import Client
from outrider.protocol.steps import Plan, Trim
from outrider.worker.kernels.select import KernelChoice, open_kernels
from outrider.worker.loading import load_runner, size_caches
from outrider.worker.results import Launched
from outrider.worker.runner import Runner

log = structlog.get_logger()


def run(context: ServiceContext) -> None:
    settings = context.settings
    started = time.monotonic()
    scheduler = Client(
        zmq.Context(), context.addresses.scheduler, context.process, settings.agreed()
    )
    torch.set_grad_enabled(False)
    # Beside the native kernels, torch's own threads would only spin on the same cores.
    torch.set_num_threads(1 if settings.kernel_backend == "native" else settings.cpu_threads)
    kernels = open_kernels(KernelChoice.of(settings, context.process.rank))
    groups = size_caches(settings)
    runner = load_runner(settings, kernels, groups)
    log.info(
        "Loaded the model",
        seconds=round(time.monotonic() - started, 2),
        dtype=settings.dtype,
        quantization=settings.quantization,
        kernels=f"{settings.kernel_backend} ({kernels.variant})",
        threads=settings.cpu_threads,
        kv_tokens=groups.full.pages * settings.page_size,
    )
    scheduler.send(Ready(Capacity(groups, kernels.variant)))
    context.started()
    _serve(scheduler, runner)


def _serve(scheduler: Client, runner: Runner) -> NoReturn:
    """While a GPU runs one step, the next is queued behind it as soon as its plan arrives."""
    running: deque[Launched] = deque()
    while True:
        if running and running[0].arrived():
            scheduler.send(running.popleft().result())
        elif not running or scheduler.has_message():
            match scheduler.receive():
                case Plan() as plan:
                    running.append(runner.launch(plan))
                case Trim() as trim:
                    runner.trim(trim)
                case other:
                    raise ProtocolError(f"the worker was sent {type(other).__name__}")
        else:
            time.sleep(0)
