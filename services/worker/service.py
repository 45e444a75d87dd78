"""The worker process: plans in, results out."""

import time
from collections import deque
from typing import NoReturn

import structlog
import torch
import zmq

from outrider.errors import UserError
from outrider.launch.contract import ServiceContext
from outrider.logs import trace_id
from outrider.protocol.client import Client
from outrider.protocol.codec import Message, ProtocolError
from outrider.protocol.control import Arrived, Capacity, Meet, Ready, Refused
from outrider.protocol.experts import CountExperts, Place
from outrider.protocol.handover import Expect, Forget
from outrider.protocol.profiles import StartProfile, StopProfile
from outrider.protocol.sockets import wait_for_any
from outrider.protocol.status import BEAT_S
from outrider.protocol.steering import Discard, Prepare
from outrider.protocol.steps import Plan, Trim
from outrider.worker.handover.couriers import Courier
from outrider.worker.handover.opening import open_courier
from outrider.worker.kernels.interface import Kernels
from outrider.worker.kernels.select import KernelChoice, open_kernels
from outrider.worker.loading import load_runner, size_caches
from outrider.worker.parallel.groups import Alone, Ranks
from outrider.worker.parallel.joining import Joining, join, open_store
from outrider.worker.profiling import Profiler
from outrider.worker.results import Launched
from outrider.worker.runner import Runner

COMPILING_POLL_S = 0.001

log = structlog.get_logger()


def run(context: ServiceContext) -> None:
    settings, started = context.settings, time.monotonic()
    scheduler = context.connect(zmq.Context())
    torch.set_grad_enabled(False)
    # Beside the native kernels, torch's own threads would only spin on the same cores.
    torch.set_num_threads(1 if settings.kernel_backend == "native" else settings.cpu_threads)
    kernels = open_kernels(KernelChoice.of(settings, context.process.rank))
    groups, courier_for = size_caches(settings), open_courier(context)
    ranks = _arrive(context, scheduler, kernels)
    runner = load_runner(settings, kernels, groups, ranks)
    log.info(
        "Loaded the model",
        seconds=round(time.monotonic() - started, 2),
        dtype=settings.dtype,
        quantization=settings.quantization,
        kernels=f"{settings.kernel_backend} ({kernels.variant})",
        threads=settings.cpu_threads,
        kv_tokens=groups.full.pages * settings.page_size,
    )
    scheduler.send(Ready(Capacity(groups, kernels.variant, runner.packer.fnuz)))
    context.started()
    _serve(
        context, scheduler, runner, courier_for(runner.packer), answers=ranks.attention.rank == 0
    )


def _arrive(context: ServiceContext, scheduler: Client, kernels: Kernels) -> Ranks:
    """No rank enters a collective until the scheduler has seen them all."""
    settings, rank = context.settings, context.process.rank
    size = settings.topology.tp_size
    joining = Joining.of(settings, rank, context.scheduler)
    hosted = [open_store(joining)] if size > 1 and rank % size == 0 else []
    for _, meet in hosted:
        scheduler.send(meet)
    scheduler.send(Arrived(kernels.variant))
    if size == 1:
        context.follow(scheduler)
        return Ranks(rank, Alone(), Alone())
    if not isinstance(answer := scheduler.receive_unless_lost(), Meet):
        _reject(answer)
    context.follow(scheduler)
    return join(joining, answer, kernels, [store for store, _ in hosted])


def _serve(
    context: ServiceContext, scheduler: Client, runner: Runner, courier: Courier, answers: bool
) -> NoReturn:
    """While a GPU runs one step, the next is queued behind it as soon as its plan arrives.

    The ranks of an attention group get the same results, and only the first sends them.
    """
    settings = context.settings
    profiler = Profiler(
        runner, context.process.rank, settings.profile_dir, settings.device != "cpu"
    )
    running: deque[Launched] = deque()
    sockets = [scheduler.socket, *courier.sockets]
    while True:
        for beat in context.pulse.due():
            scheduler.send(beat)
        while running and running[0].arrived():
            launched = running.popleft()
            if answers:
                scheduler.send(launched.result())
        for news in (*courier.work(), *runner.grammars.answers()):
            scheduler.send(news)
        idle_s = COMPILING_POLL_S if runner.grammars.busy else BEAT_S
        if scheduler.socket in wait_for_any(sockets, 0 if running or courier.busy else idle_s):
            match scheduler.receive():
                case Plan() as plan:
                    running.append(profiler.launch(plan))
                    courier.launched(plan)
                    for admit in plan.admit if answers else ():
                        log.debug("Request admitted", slot=admit.slot, **trace_id(admit.trace))
                case Expect() | Forget() as expectation:
                    for awaiting in courier.obey(expectation):
                        scheduler.send(awaiting)
                case Prepare() | Discard() as about_grammar:
                    runner.grammars.obey(about_grammar)
                case Trim() as trim:
                    runner.trim(trim)
                case CountExperts(ticket):
                    scheduler.send(runner.placements.load(ticket))
                case Place() as place:
                    runner.placements.place(place)
                case StartProfile() | StopProfile() as order:
                    scheduler.send(profiler.obey(order))
                case other:
                    _reject(other)
        else:
            time.sleep(0)


def _reject(message: Message) -> NoReturn:
    if isinstance(message, Refused):
        raise UserError(message.reason)
    raise ProtocolError(f"the worker was sent {type(message).__name__}")
