"""The scheduler process: one epoch after another."""

import signal
import time
from contextlib import suppress
from dataclasses import replace
from types import FrameType

import structlog

from outrider.launch.contract import ServiceContext
from outrider.protocol.control import Capacity, Ready
from outrider.protocol.recovery import Blame, Ending
from outrider.protocol.status import EPOCHS
from outrider.scheduler.arrivals import Arrivals, Drained, Interrupted
from outrider.scheduler.core import Core
from outrider.scheduler.epochs import Epoch, Fault
from outrider.scheduler.limits import Limits
from outrider.scheduler.peers import Peers
from outrider.scheduler.recording.dumps import Dumps
from outrider.scheduler.recording.recorder import Recorder
from outrider.scheduler.shrinking import after_fault

# Tokens that --stream-interval holds back are lost with their epoch. So a suspect that is cleared
# before one of its events is due would fail in company again and again.
TRIAL_GROWTH = 4

log = structlog.get_logger()


def run(context: ServiceContext) -> None:
    with suppress(Drained):
        _Scheduler(context).serve()


class _Scheduler:
    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        self._peers = Peers(context)
        self._dumps = Dumps(context.settings)
        signal.signal(signal.SIGTERM, self._terminate)

    def serve(self) -> None:
        settings, peers = self._context.settings, self._peers
        limits = Limits.of(settings, capacity := self._gather())
        self._context.started()
        while True:
            # The wall clock keeps epochs unique across restarts, which share no other state.
            recorder = Recorder(Core(limits, epoch=time.time_ns() // 1000))
            epoch = Epoch(self._context, peers, recorder, self._dumps)
            if peers.has_served:
                epoch.probe()
            peers.announce(Ready(capacity))
            fault = self._run(epoch, recorder)
            lessons = self._learn(fault, limits, Limits.of(settings, capacity))
            limits = replace(
                Limits.of(settings, capacity := self._gather()),
                chunk_tokens=lessons.chunk_tokens,
                max_running=lessons.max_running,
                cautious_steps=lessons.cautious_steps,
                trial_tokens=lessons.trial_tokens,
            )
            log.info("Serving again", prompt_tokens=limits.budget(0), rows=limits.max_running)

    def _gather(self) -> Capacity:
        while True:
            try:
                return Arrivals(self._peers, self._context).wait()
            except Interrupted as cause:
                self._peers.end_epoch(Ending(str(cause), Blame((), ())))

    def _run(self, epoch: Epoch, recorder: Recorder) -> Fault:
        try:
            fault = epoch.serve()
        except Drained:
            raise
        except Exception as error:  # A new process follows, which is safer than going on.
            reason = f"the scheduler failed: {type(error).__name__}: {error}"
            self._dumps.write(recorder, reason).result()
            raise
        log.error("The epoch has ended", reason=fault.ending.reason)
        self._peers.count(EPOCHS, fault.cause)
        if fault.cause != "stop":
            self._dumps.write(recorder, fault.ending.reason)
        self._peers.end_epoch(fault.ending)
        return fault

    def _learn(self, fault: Fault, limits: Limits, full: Limits) -> Limits:
        if fault.ending.blame.convicted:  # The step's size was not the cause.
            return full
        trial_tokens = TRIAL_GROWTH * limits.trial_tokens if fault.relapse else full.trial_tokens
        limits = replace(limits, cautious_steps=0, trial_tokens=trial_tokens)
        if fault.cause in ("exception", "memory"):
            return after_fault(limits, fault.steps, fault.cause == "memory")
        return limits

    def _terminate(self, number: int, _: FrameType | None) -> None:
        """A launcher that gives up stops it just as it records the reason."""
        self._dumps.finish()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
