"""A worker's loop for one epoch: plans in, results out."""

import time
from collections import deque
from typing import NoReturn

import structlog

from outrider.errors import Hopeless, PeerRestarted, UserError
from outrider.launch.contract import ServiceContext
from outrider.logs import trace_id
from outrider.protocol.codec import Message, ProtocolError
from outrider.protocol.control import Refused
from outrider.protocol.experts import CountExperts, Place
from outrider.protocol.handover import Expect, Forget
from outrider.protocol.profiles import StartProfile, StopProfile
from outrider.protocol.recovery import Dismissed, Faulted, Parting
from outrider.protocol.sockets import wait_for_any
from outrider.protocol.status import BEAT_S
from outrider.protocol.steering import Discard, Prepare
from outrider.protocol.steps import Plan, Trim
from outrider.worker.handover.couriers import Courier
from outrider.worker.loading import is_shortage
from outrider.worker.profiling import Profiler
from outrider.worker.results import Launched
from outrider.worker.runner import Runner
from outrider.worker.tether import Tether

COMPILING_POLL_S = 0.001
QUIET_S = 1.0  # Without a request in a step, after which a draining worker leaves.

log = structlog.get_logger()


class Epoch:
    """While a GPU runs one step, the next is queued behind it as soon as its plan arrives.

    The ranks of an attention group get the same results, and only the first sends them.
    """

    def __init__(
        self,
        context: ServiceContext,
        tether: Tether,
        runner: Runner,
        courier: Courier,
        profiler: Profiler,
    ) -> None:
        self._context = context
        self._tether, self._scheduler = tether, tether.scheduler
        self._runner = runner
        self._courier = courier
        self._profiler = profiler
        self._answers = context.process.rank % context.settings.topology.group_size == 0
        self._running: deque[Launched] = deque()
        self._proven = False  # Whether a step has completed.
        self._moved = self._worked = time.monotonic()

    def serve(self, on_probation: bool) -> bool:
        """Until the epoch ends; True if it has drained instead.

        Each later epoch opens with a step of padding. If even that fails, only a new process helps.
        """
        try:
            return self._loop()
        except UserError:
            raise
        except Exception as error:
            if on_probation and not self._proven:
                raise
            log.exception("A step failed")
            detail = str(error).strip().partition("\n")[0][:300]
            self._scheduler.send(Faulted(type(error).__name__, detail, is_shortage(error)))
        with self._context.pulse.kept():
            self._scheduler.wait_until_lost()
        return False

    def _loop(self) -> bool:
        scheduler, running, courier = self._scheduler, self._running, self._courier
        sockets = [*scheduler.sockets, *courier.sockets]
        grammars = self._runner.grammars
        while True:
            while running and running[0].arrived():
                launched = running.popleft()
                self._proven, self._moved = True, time.monotonic()
                if self._answers:
                    scheduler.send(launched.result())
            self._beat()  # Only now, or a long step that has just ended would count as stuck.
            for news in (*courier.work(), *grammars.answers()):
                scheduler.send(news)
            idle_s = COMPILING_POLL_S if grammars.busy else BEAT_S
            wait_for_any(sockets, 0 if running or courier.busy or scheduler.has_news else idle_s)
            lost = scheduler.is_lost()
            if (message := scheduler.take()) is not None:
                self._obey(message)  # Even after a loss, since its peers run those plans too.
            elif lost:
                return self._context.draining.is_set()
            elif self._context.draining.is_set() and time.monotonic() - self._worked > QUIET_S:
                scheduler.send(Parting())
                return True
            else:
                time.sleep(0)

    def _beat(self) -> None:
        """Not while the device is stuck in a step."""
        if self._proven and not self._running:
            self._context.pulse.idle()
        if not self._running or time.monotonic() - self._moved < BEAT_S:
            for beat in self._context.pulse.due():
                self._scheduler.send(beat)

    def _obey(self, message: Message) -> None:
        scheduler, runner = self._scheduler, self._runner
        match message:
            case Plan():
                self._launch(message)
            case Expect() | Forget():
                for awaiting in self._courier.obey(message):
                    scheduler.send(awaiting)
            case Prepare() | Discard():
                runner.grammars.obey(message)
            case Trim():
                runner.trim(message)
            case CountExperts(ticket):
                scheduler.send(runner.placements.load(ticket))
            case Place():
                with self._tether.away():
                    runner.placements.place(message)
            case StartProfile() | StopProfile():
                with self._context.pulse.kept():  # A long trace takes a while to write.
                    scheduler.send(self._profiler.obey(message))
            case _:
                reject(message)

    def _launch(self, plan: Plan) -> None:
        if not self._running:
            self._moved = time.monotonic()
        if not plan.header.probe:
            self._context.pulse.busy()
        with self._tether.away():
            self._running.append(self._profiler.launch(plan))
        self._courier.launched(plan)
        if not plan.header.probe:
            self._worked = time.monotonic()
        for admit in plan.admit if self._answers else ():
            log.debug("Request admitted", slot=admit.slot, **trace_id(admit.trace))


def reject(message: Message) -> NoReturn:
    if isinstance(message, Refused):
        raise Hopeless(message.reason)
    if isinstance(message, Dismissed):
        raise PeerRestarted(message.reason)
    raise ProtocolError(f"the worker was sent {type(message).__name__}")
