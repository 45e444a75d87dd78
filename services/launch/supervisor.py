"""Keeping services running: restarting those that die or hang, and stopping them in order."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby

import psutil
import structlog
from msgspec.structs import replace

from outrider.errors import UserError
from outrider.launch.contract import Alive, Assignment, Drained, Loaded, Stalled, Started, Stopped
from outrider.launch.processes import Lifeline, Service, readable
from outrider.protocol.control import Role
from outrider.protocol.status import BEAT_S

TICK_S = 0.25
STABLE_S = 10.0  # A service that has worked for so long is not in a crash loop.
BACK_OFF_S = 0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0
# Only a step can take long. A process that a signal has stopped is not in one.
IDLE_PATIENCE_S = 30.0
TOKENIZER_PATIENCE_S = 60.0  # Its streams would not outlive it.

log = structlog.get_logger()


class _Ward:
    """One service, through all its restarts."""

    def __init__(self, jobs: Sequence[Assignment]) -> None:
        self.role, self.settings = jobs[0].role, jobs[0].launch.settings
        self.running = [Service(jobs)]  # Empty while it backs off.
        self.heard: dict[Lifeline, float] = {}  # Of the processes that have started.
        self.pids: dict[Lifeline, int] = {}
        self.drained: set[Lifeline] = set()
        self.stall: str | None = None  # Why it cannot start, if that is for want of its files.
        self._jobs = jobs
        self._streak = 0
        self._due = 0.0
        self._working_since = math.inf

    @property
    def lifelines(self) -> list[Lifeline]:
        return [each for s in self.running for each in s.lifelines if each not in self.drained]

    @property
    def works(self) -> bool:
        return len(self.heard) == len(self._jobs)

    def started(self, lifeline: Lifeline, pid: int) -> None:
        self.heard[lifeline], self.pids[lifeline] = time.monotonic(), pid
        if self.works:
            self._working_since = time.monotonic()
            if restarts := self._jobs[0].restarts:
                log.info(f"The {self.role} is back", restarts=restarts)

    def loaded(self, rank: int, checksum: int) -> None:
        """Keeps a rank's checksum, which its next process is held to."""
        self._jobs = [
            replace(job, first_checksum=checksum) if job.rank == rank else job for job in self._jobs
        ]

    def stalled(self, reason: str | None) -> None:
        """Notes that it waits for its files, which is no crash loop."""
        if reason is not None and reason != self.stall:
            log.error(f"The {self.role} waits for its checkpoint", reason=reason)
        self.stall, self._streak = reason, 0

    def hung(self) -> str:
        """Why it counts as hung; or empty."""
        for lifeline, when in sorted(self.heard.items(), key=lambda entry: entry[1]):
            silent_s = time.monotonic() - when - BEAT_S
            late = silent_s > 0 and silent_s > self._patience_s(lifeline)
            if late and not readable([lifeline], 0):  # Ending another service can take long.
                culprit = next(filter(self._is_stopped, self.heard), lifeline)
                name = f"{culprit.name} (pid {self.pids[culprit]})"
                return f"{name} was silent for {silent_s:.0f} s (--watchdog-timeout)"
        return ""

    def end(self, *gentler: signal.Signals) -> None:
        while self.running:
            self.running.pop().stop(*gentler)
        self.heard, self.pids, self.stall = {}, {}, None

    def restart_later(self, reason: str) -> None:
        worked_until = min(self.heard.values(), default=0.0)  # A hang is no work.
        if worked_until - self._working_since > STABLE_S:
            self._streak = 0
        if self._streak >= self.settings.max_restarts:
            loop = f", after {self._streak} restarts in a row (--max-restarts)" * bool(self._streak)
            raise UserError(reason + loop)
        pause_s = BACK_OFF_S[min(self._streak, len(BACK_OFF_S) - 1)]
        log.error(f"Restarting the {self.role}", reason=reason, after_s=pause_s)
        if self.stall is None:
            self._streak += 1
        self.end()
        self._due, self._working_since = time.monotonic() + pause_s, math.inf

    def restart_if_due(self) -> None:
        if not self.running and time.monotonic() >= self._due:
            self._jobs = [replace(job, restarts=job.restarts + 1) for job in self._jobs]
            self.running = [Service(self._jobs)]

    def _patience_s(self, lifeline: Lifeline) -> float:
        if self.role is Role.TOKENIZER:
            return TOKENIZER_PATIENCE_S
        stepping = self.role is Role.WORKER and not self._is_stopped(lifeline)
        return min(self.settings.watchdog_timeout, math.inf if stepping else IDLE_PATIENCE_S)

    def _is_stopped(self, lifeline: Lifeline) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pids[lifeline]).status() == psutil.STATUS_STOPPED
        return False


class Supervisor:
    def __init__(self) -> None:
        self.has_served = False  # Until then a fault is most likely a mistake, and ends everything.
        self._wards: list[_Ward] = []
        self._draining: list[_Ward] = []
        self._deadline = math.inf

    def start(self, jobs: Sequence[Assignment]) -> None:
        """Starts jobs of one role. A replica's workers share collectives, so restart together."""
        size = jobs[0].launch.settings.topology.tp_size if jobs[0].role is Role.WORKER else 1
        self._wards += (_Ward([*own]) for _, own in groupby(jobs, lambda job: job.rank // size))

    def watch(self, on_ready: Callable[[], None]) -> None:
        """Returns once they have drained. A fault that restarts cannot mend is raised."""
        while not self._has_drained():
            owners = {lifeline: ward for ward in self._wards for lifeline in ward.lifelines}
            before = time.monotonic()
            speakers = readable(list(owners), TICK_S)
            if (now := time.monotonic()) - before > BEAT_S:  # The launcher was frozen as well.
                for ward in self._wards:
                    ward.heard = dict.fromkeys(ward.heard, now)
            for lifeline in speakers:
                if lifeline in owners[lifeline].lifelines:
                    self._hear(owners[lifeline], lifeline)
            if not self.has_served and all(ward.works for ward in self._wards):
                self.has_served = True
                on_ready()
            for ward in self._wards if self.has_served else ():
                if reason := ward.hung():
                    self._lose(ward, Stopped(reason))
                if ward not in self._draining:
                    ward.restart_if_due()

    def drain(self, timeout_s: float) -> bool:
        """False if that has begun already. Behind a tokenizer, the others need no telling."""
        if self._draining:
            return False
        self._draining = [w for w in self._wards if w.role is Role.TOKENIZER] or self._wards
        self._deadline = time.monotonic() + timeout_s
        for ward in self._draining:
            for service in ward.running:
                service.drain()
        return True

    def ailment(self, timeout_s: float) -> str:
        """Empty if all are well. Any thread may ask."""
        if not self.has_served or self._draining:
            return "stopping" if self._draining else "starting"
        for ward in self._wards:
            if stall := ward.stall:
                return f"the {ward.role} waits for its checkpoint: {stall}"
            if not ward.works:
                return f"the {ward.role} is restarting"
            for lifeline, when in ward.heard.copy().items():
                if (silent_s := time.monotonic() - when) > timeout_s:
                    return f"{lifeline.name} has been silent for {silent_s:.0f} s"
        return ""

    def stop(self) -> None:
        """Senders go before those they send to; the tokenizer first, to tell its clients."""
        order = [Role.TOKENIZER, Role.SCHEDULER, Role.DETOKENIZER, Role.WORKER]
        for ward in sorted(self._wards, key=lambda ward: order.index(ward.role)):
            ward.end(signal.SIGTERM)

    def _has_drained(self) -> bool:
        busy = any(ward.lifelines and ward.pids for ward in self._draining)
        return bool(self._draining) and (not busy or time.monotonic() >= self._deadline)

    def _hear(self, ward: _Ward, lifeline: Lifeline) -> None:
        match report := lifeline.next_report():
            case Started(pid):
                ward.started(lifeline, pid)
            case Loaded(checksum):
                ward.loaded(lifeline.rank, checksum)
            case Stalled(reason):
                ward.stalled(reason)
            case Alive() if lifeline in ward.heard:
                ward.heard[lifeline] = time.monotonic()
            case Drained() if ward in self._draining:
                ward.drained.add(lifeline)
                ward.heard.pop(lifeline, 0)
            case Drained():
                self._lose(ward, Stopped(f"{lifeline.name} was told to stop, by another"))
            case Stopped():
                self._lose(ward, report)

    def _lose(self, ward: _Ward, stopped: Stopped) -> None:
        if ward in self._draining:
            log.error("A service ended while it drained", reason=stopped.reason)
            ward.end()
        elif stopped.final or not self.has_served:
            raise UserError(stopped.reason)
        else:
            ward.restart_later(stopped.reason)
