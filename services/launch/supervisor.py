"""Keeping services running: restarting those that die or hang, and stopping them in order."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from itertools import groupby

import structlog

from outrider.errors import UserError
from outrider.launch.contract import Assignment
from outrider.launch.processes import Lifeline, readable
from outrider.launch.reports import (
    Alive,
    Busy,
    Drained,
    DroppedLogLines,
    Loaded,
    Progress,
    Stalled,
    Started,
    Stopped,
)
from outrider.launch.wards import Ward
from outrider.protocol.control import Role
from outrider.protocol.status import BEAT_S

TICK_S = 0.25

log = structlog.get_logger()


class Supervisor:
    def __init__(self, dropped_log_lines: Callable[[], int]) -> None:
        self.has_served = False  # Until then a fault is most likely a mistake, and ends everything.
        self._dropped_log_lines = dropped_log_lines
        self._wards: list[Ward] = []
        self._draining: list[Ward] = []
        self._deadline = math.inf

    def start(self, jobs: Sequence[Assignment]) -> None:
        """Starts jobs of one role. A replica's workers share collectives, so restart together."""
        size = jobs[0].launch.settings.topology.tp_size if jobs[0].role is Role.WORKER else 1
        self._wards += (Ward([*own]) for _, own in groupby(jobs, lambda job: job.rank // size))

    def watch(self, on_ready: Callable[[], None], on_tick: Callable[[], None]) -> None:
        """Returns once they have drained. A fault that restarts cannot mend is raised."""
        while not self._has_drained():
            owners = {lifeline: ward for ward in self._wards for lifeline in ward.lifelines}
            before = time.monotonic()
            speakers = readable(list(owners), TICK_S)
            if time.monotonic() - before > BEAT_S:  # The launcher was frozen as well.
                for ward in self._wards:
                    ward.forgive_silence()
            on_tick()
            for lifeline in speakers:
                if lifeline in owners[lifeline].lifelines:
                    self._hear(owners[lifeline], lifeline)
            if not self.has_served and all(ward.works for ward in self._wards):
                self.has_served = True
                on_ready()
            for ward in self._wards:
                if reason := ward.stuck_starting() or (self.has_served and ward.hung()):
                    self._lose(ward, Stopped(reason))
                if ward not in self._draining:
                    ward.restart_if_due()

    def drain(self, timeout_s: float) -> None:
        """Begins that, unless it has begun. Behind a tokenizer, the others need no telling."""
        if self._draining:
            return
        self._draining = [w for w in self._wards if w.role is Role.TOKENIZER] or self._wards
        self._deadline = time.monotonic() + timeout_s
        for ward in self._draining:
            for service in ward.running:
                service.drain()

    def ailment(self, timeout_s: float) -> str:
        """Empty if each service, and at least one replica, is well. Any thread may ask."""
        if not self.has_served or self._draining:
            return "stopping" if self._draining else "starting"
        ailments = {ward: ward.ailment(timeout_s) for ward in self._wards}
        for ward, ailment in ailments.items():
            if ailment and all(ailments[other] for other in self._other_replicas(ward)):
                return ailment
        return ""

    def stop(self) -> None:
        """Senders go before those they send to; the tokenizer first, to tell its clients."""
        order = [Role.TOKENIZER, Role.SCHEDULER, Role.DETOKENIZER, Role.WORKER]
        for ward in sorted(self._wards, key=lambda ward: order.index(ward.role)):
            ward.end(signal.SIGTERM)

    def _other_replicas(self, ward: Ward) -> list[Ward]:
        others = (other for other in self._wards if other is not ward)
        return [other for other in others if other.role is ward.role is Role.WORKER]

    def _is_dispensable(self, ward: Ward) -> bool:
        """Whether it is a replica, and giving up would end others that are in no crash loop."""
        others = self._other_replicas(ward)
        schedules = any(other.role is Role.SCHEDULER for other in self._wards)
        elsewhere = ward.role is Role.WORKER and ward.settings.topology.replicas > 1 + len(others)
        return (schedules and elsewhere) or not all(other.in_crash_loop for other in others)

    def _has_drained(self) -> bool:
        busy = any(ward.lifelines and ward.pids for ward in self._draining)
        return bool(self._draining) and (not busy or time.monotonic() >= self._deadline)

    def _hear(self, ward: Ward, lifeline: Lifeline) -> None:
        match report := lifeline.next_report():
            case Started(pid):
                ward.started(lifeline, pid)
            case Loaded(checksum):
                ward.loaded(lifeline.rank, checksum)
            case Stalled(reason):
                ward.stalled(reason)
            case Progress(phase):
                ward.startup.progress(phase)
            case Busy(True):
                ward.busy.add(lifeline)
            case Busy():
                ward.busy.discard(lifeline)
            case Alive():
                ward.alive(lifeline)
                # Only one process passes the count on, so that the metric's sum is right.
                if lifeline in self._wards[-1].lifelines[:1] and self._dropped_log_lines():
                    lifeline.tell(DroppedLogLines(self._dropped_log_lines()))
            case Drained() if ward in self._draining:
                ward.drained.add(lifeline)
                ward.heard.pop(lifeline, 0)
            case Drained():
                self._lose(ward, Stopped(f"{lifeline.name} was told to stop, by another"))
            case Stopped():
                self._lose(ward, report)

    def _lose(self, ward: Ward, stopped: Stopped) -> None:
        if ward in self._draining:
            log.error("A service ended while it drained", reason=stopped.reason)
            ward.end()
        elif stopped.final or not self.has_served:
            raise UserError(stopped.reason)
        else:
            ward.restart_later(stopped, self._is_dispensable(ward))
