"""One service, or one replica's workers, through all its restarts."""

import math
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import psutil
import structlog
from msgspec.structs import replace

from outrider.errors import UserError
from outrider.launch.contract import Assignment
from outrider.launch.processes import Lifeline, Service, readable
from outrider.launch.reports import Stopped
from outrider.launch.startup import StartupWatchdog, usage_of
from outrider.protocol.control import Role
from outrider.protocol.status import BEAT_S

STABLE_S = 10.0  # A service that has worked for so long is not in a crash loop.
BACK_OFF_S = 0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0
# Only a step can take long. A process that a signal has stopped is not in one.
IDLE_PATIENCE_S = 30.0
TOKENIZER_PATIENCE_S = 60.0  # Its streams would not outlive it.

log = structlog.get_logger()


class Ward:
    def __init__(self, jobs: Sequence[Assignment]) -> None:
        self.role, self.settings = jobs[0].role, jobs[0].launch.settings
        self.heard: dict[Lifeline, float] = {}  # Of the processes that have started.
        self.pids: dict[Lifeline, int] = {}
        self.drained: set[Lifeline] = set()
        self.busy: set[Lifeline] = set()  # The workers that are running requests.
        self.stall: str | None = None  # Why it cannot start, if that is for want of its files.
        self._jobs = jobs
        self._streak = 0
        self._due = 0.0
        self._working_since = math.inf
        topology, self._name, self._fields = self.settings.topology, f"the {self.role}", {}
        if self.role is Role.WORKER and topology.replicas > 1:
            self._fields["replica"] = replica = jobs[0].rank // topology.tp_size
            self._name += f" of replica {replica}"
        self._spawn()

    @property
    def lifelines(self) -> list[Lifeline]:
        return [each for s in self.running for each in s.lifelines if each not in self.drained]

    @property
    def works(self) -> bool:
        return len(self.heard) == len(self._jobs)

    @property
    def in_crash_loop(self) -> bool:
        """Whether it has gone past --max-restarts, and has not worked for long since."""
        return self._streak > self.settings.max_restarts and not self._is_stable()

    def started(self, lifeline: Lifeline, pid: int) -> None:
        self.heard[lifeline], self.pids[lifeline] = time.monotonic(), pid
        self.startup.progress()
        if self.works:
            self._working_since = time.monotonic()
            if restarts := self._jobs[0].restarts:
                log.info(f"The {self.role} is back", restarts=restarts, **self._fields)

    def alive(self, lifeline: Lifeline) -> None:
        if lifeline in self.heard:
            self.heard[lifeline] = time.monotonic()
        else:
            self.startup.alive(lifeline)

    def forgive_silence(self) -> None:
        self.heard = dict.fromkeys(self.heard, time.monotonic())
        self.startup.progress()

    def loaded(self, rank: int, checksum: int) -> None:
        """Keeps a rank's checksum, which its next process is held to."""
        self._jobs = [
            replace(job, first_checksum=checksum) if job.rank == rank else job for job in self._jobs
        ]

    def stalled(self, reason: str | None) -> None:
        """Notes that it waits for its files, which is no crash loop."""
        if reason is not None and reason != self.stall:
            log.error(f"The {self.role} waits for its checkpoint", reason=reason, **self._fields)
        if reason is not None:
            self._streak = 0
        self.stall = reason
        self.startup.progress()

    def stuck_starting(self) -> str:
        """Why it counts as hung before it has started; or empty."""
        starting = [each for each in self.lifelines if each not in self.pids]
        if (problem := self.startup.problem(starting)) and not readable(starting, 0):
            return f"{self._name} {problem} (--watchdog-timeout)"
        return ""

    def hung(self) -> str:
        """Why it counts as hung since it has started; or empty."""
        for lifeline, when in sorted(self.heard.items(), key=lambda entry: entry[1]):
            silent_s = time.monotonic() - when - BEAT_S
            late = silent_s > 0 and silent_s > self._patience_s(lifeline)
            if late and not readable([lifeline], 0):  # Ending another service can take long.
                culprit = next(filter(self._is_stopped, self.heard), lifeline)
                name = f"{culprit.name} (pid {self.pids[culprit]})"
                return f"{name} was silent for {silent_s:.0f} s (--watchdog-timeout)"
        return ""

    def ailment(self, timeout_s: float) -> str:
        """Empty if it is well. Any thread may ask."""
        if stall := self.stall:
            return f"{self._name} waits for its checkpoint: {stall}"
        if not self.works:
            return f"{self._name} is restarting"
        for lifeline, when in self.heard.copy().items():
            if (silent_s := time.monotonic() - when) > timeout_s:
                return f"{lifeline.name} has been silent for {silent_s:.0f} s"
        return ""

    def end(self, *gentler: signal.Signals) -> None:
        while self.running:
            self.running.pop().stop(*gentler)
        self.heard, self.pids, self.busy, self.stall = {}, {}, set(), None

    def restart_later(self, stopped: Stopped, dispensable: bool) -> None:
        """Ends it, and sets a time for its restart. Raises if --max-restarts rules one out.

        A `dispensable` one is retried past that limit, since the server works without it.
        """
        if self._is_stable():
            self._streak = 0
        limit, reason = self.settings.max_restarts, stopped.reason
        if not limit:
            raise UserError(reason)
        pause_s = 0.0
        if not (self.busy or stopped.blameless or self.stall is not None):
            if self._streak >= limit:
                reason += f", after {self._streak} restarts in a row (--max-restarts)"
                if not dispensable:
                    raise UserError(reason)
                log.error("A replica is in a crash loop; the others serve on", **self._fields)
            pause_s = BACK_OFF_S[min(self._streak, len(BACK_OFF_S) - 1)]
            self._streak += 1
        log.error(f"Restarting the {self.role}", reason=reason, after_s=pause_s, **self._fields)
        self.end()
        self._due, self._working_since = time.monotonic() + pause_s, math.inf

    def restart_if_due(self) -> None:
        if not self.running and time.monotonic() >= self._due:
            self._jobs = [replace(job, restarts=job.restarts + 1) for job in self._jobs]
            self._spawn()

    def _spawn(self) -> None:
        self.running = [service := Service(self._jobs)]  # Empty while it backs off.
        measure = partial(usage_of, service.pid)
        self.startup = StartupWatchdog(self.settings.watchdog_timeout, measure)

    def _is_stable(self) -> bool:
        worked_until = min(self.heard.values(), default=0.0)  # A hang is no work.
        return worked_until - self._working_since > STABLE_S

    def _patience_s(self, lifeline: Lifeline) -> float:
        if self.role is Role.TOKENIZER:
            return TOKENIZER_PATIENCE_S
        stepping = self.role is Role.WORKER and not self._is_stopped(lifeline)
        return min(self.settings.watchdog_timeout, math.inf if stepping else IDLE_PATIENCE_S)

    def _is_stopped(self, lifeline: Lifeline) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pids[lifeline]).status() == psutil.STATUS_STOPPED
        return False
