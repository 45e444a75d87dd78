"""A group of service processes that live and die together."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from outrider.errors import UserError
from outrider.launch.contract import Alive, Assignment, Exited, Report, Started, Stopped
from outrider.protocol.control import Role

STOP_TIMEOUT_S = 3.0


class _Lifeline:
    def __init__(
        self, job: Assignment, end: socket.socket, process: subprocess.Popen[bytes]
    ) -> None:
        self.socket = end
        self.name = job.name
        self._process = process
        with suppress(OSError):  # If it has died already, `next_report` says how.
            end.sendall(msgspec.json.encode(job) + b"\n")

    def fileno(self) -> int:
        return self.socket.fileno()

    def next_report(self) -> Started | Alive | Stopped:
        # Unbuffered, so that a report cannot hide from `select` behind an earlier one.
        line = b""
        with suppress(OSError), self.socket.makefile("rb", buffering=0) as reports:
            line = reports.readline()
        report: Report = (
            msgspec.json.decode(line, type=Report)
            if line
            else Exited(self._process.pid, self._process.wait())
        )
        if not isinstance(report, Exited):
            return report
        code = report.code
        how = (
            f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        )
        return Stopped(f"{self.name} (pid {report.pid}) {how}")

    def wait_until_closed(self, deadline: float) -> bool:
        with suppress(ConnectionError):
            while _readable([self], max(0, deadline - time.monotonic())):
                if not self.socket.recv(1 << 16):
                    return True
            return False
        return True


class _Service:
    """The processes of one role. Several are the children of a fork server, in its group."""

    def __init__(self, jobs: Sequence[Assignment]) -> None:
        self.role = jobs[0].role
        ours, theirs = zip(*(socket.socketpair() for _ in jobs), strict=True)
        descriptors = [end.fileno() for end in theirs]
        inherited = jobs[0].launch.listeners if self.role is Role.TOKENIZER else ()
        quiet_pools = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "outrider.launch.child",
                self.role,
                *map(str, descriptors),
            ],
            stdin=subprocess.DEVNULL,
            pass_fds=(*descriptors, *inherited),
            env=quiet_pools | dict(os.environ),
            process_group=0,  # Ctrl-C reaches only the launcher, which stops them in order.
        )
        for end in theirs:
            end.close()
        self.lifelines = [_Lifeline(*pair, self._process) for pair in zip(jobs, ours, strict=True)]

    def stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
            deadline = time.monotonic() + STOP_TIMEOUT_S
            if all(lifeline.wait_until_closed(deadline) for lifeline in self.lifelines):
                break
        self._process.kill()
        self._process.wait()
        for lifeline in self.lifelines:
            lifeline.socket.close()


class Supervisor:
    def __init__(self) -> None:
        self._services: list[_Service] = []
        self._heard: dict[_Lifeline, float] = {}  # Empty until all have started.

    def start(self, jobs: Sequence[Assignment]) -> None:
        """They have one role."""
        self._services.append(_Service(jobs))

    def watch(self, on_ready: Callable[[], None]) -> NoReturn:
        """Runs until a process ends, and raises with the cause."""
        lifelines = [lifeline for service in self._services for lifeline in service.lifelines]
        starting = set(lifelines)
        while True:
            for lifeline in _readable(lifelines, None):
                match lifeline.next_report():
                    case Started():
                        starting.remove(lifeline)
                        if not starting:
                            self._heard = dict.fromkeys(lifelines, time.monotonic())
                            on_ready()
                    case Alive() if not starting:
                        self._heard[lifeline] = time.monotonic()
                    case Stopped(reason):
                        raise UserError(reason)

    def ailment(self, timeout_s: float) -> str:
        """Empty if all are well. Any thread may ask."""
        if not (heard := self._heard):
            return "starting"
        lifeline, when = min(heard.items(), key=lambda entry: entry[1])
        silent_s = time.monotonic() - when
        return f"{lifeline.name} has been silent for {silent_s:.0f} s" * (silent_s > timeout_s)

    def stop(self) -> None:
        """Senders go before those they send to; the tokenizer first, to tell its clients."""
        order = [Role.TOKENIZER, Role.SCHEDULER, Role.DETOKENIZER, Role.WORKER]
        for service in sorted(self._services, key=lambda service: order.index(service.role)):
            service.stop()


def _readable(lifelines: Sequence[_Lifeline], seconds: float | None) -> list[_Lifeline]:
    return select.select(lifelines, [], [], seconds)[0]
