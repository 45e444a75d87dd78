"""Service processes that live and die together, and the launcher's lifeline to each."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from outrider.launch.contract import (
    DRAIN,
    Alive,
    Assignment,
    Drained,
    Exited,
    Loaded,
    Report,
    Stalled,
    Started,
    Stopped,
)
from outrider.protocol.control import Role

STOP_TIMEOUT_S = 3.0


class Lifeline:
    def __init__(
        self, job: Assignment, end: socket.socket, process: subprocess.Popen[bytes]
    ) -> None:
        self.socket = end
        self.name, self.rank = job.name, job.rank
        self._process = process
        with suppress(OSError):  # If it has died already, `next_report` says how.
            end.sendall(msgspec.json.encode(job) + b"\n")

    def fileno(self) -> int:
        return self.socket.fileno()

    def next_report(self) -> Started | Loaded | Stalled | Alive | Drained | Stopped:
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
            while readable([self], max(0, deadline - time.monotonic())):
                if not self.socket.recv(1 << 16):
                    return True
            return False
        return True


class Service:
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
        self.lifelines = [Lifeline(*pair, self._process) for pair in zip(jobs, ours, strict=True)]

    def drain(self) -> None:
        for lifeline in self.lifelines:
            with suppress(OSError):
                lifeline.socket.send(DRAIN)

    def stop(self, *gentler: signal.Signals) -> None:
        for number in (*gentler, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
            deadline = time.monotonic() + STOP_TIMEOUT_S
            if all(lifeline.wait_until_closed(deadline) for lifeline in self.lifelines):
                break
        self._process.kill()
        self._process.wait()
        for lifeline in self.lifelines:
            lifeline.socket.close()


def readable(lifelines: Sequence[Lifeline], seconds: float) -> list[Lifeline]:
    return select.select(lifelines, [], [], seconds)[0]
