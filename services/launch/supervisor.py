"""A group of service processes that live and die together."""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec

from outrider.errors import UserError
from outrider.launch.contract import Assignment, Report, Started, Stopped
from outrider.protocol.control import Role

STOP_TIMEOUT_S = 3.0


class _Child:
    def __init__(self, job: Assignment) -> None:
        self.role = job.role
        self.lifeline, theirs = socket.socketpair()
        # Unbuffered, so that a report cannot hide from `select` behind an earlier one.
        self._reports = self.lifeline.makefile("rb", buffering=0)
        quiet_pools = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "outrider.launch.child",
                    job.role,
                    str(theirs.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *job.listeners),
                env=quiet_pools | dict(os.environ),
                process_group=0,  # Ctrl-C reaches only the launcher, which stops them in order.
            )
        with suppress(OSError):  # If it has died already, `next_report` says how.
            self.lifeline.sendall(msgspec.json.encode(job) + b"\n")

    def fileno(self) -> int:
        return self.lifeline.fileno()

    def next_report(self) -> Report:
        with suppress(OSError):
            if line := self._reports.readline():
                report: Report = msgspec.json.decode(line, type=Report)
                return report
        code = self.process.wait()
        how = (
            f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        )
        return Stopped(f"the {self.role} (pid {self.process.pid}) {how}")

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._reports.close()
        self.lifeline.close()


class Supervisor:
    def __init__(self) -> None:
        self._children: list[_Child] = []

    def start(self, job: Assignment) -> None:
        self._children.append(_Child(job))

    def watch(self, on_ready: Callable[[], None]) -> NoReturn:
        """Runs until a service ends, and raises with the cause."""
        starting = set(self._children)
        while True:
            for child in select.select(self._children, [], [])[0]:
                match child.next_report():
                    case Started():
                        starting.remove(child)
                        if not starting:
                            on_ready()
                    case Stopped(reason):
                        raise UserError(reason)

    def stop(self) -> None:
        """Senders go before those they send to; the tokenizer first, to tell its clients."""
        order = [Role.TOKENIZER, Role.SCHEDULER, Role.DETOKENIZER, Role.WORKER]
        for child in sorted(self._children, key=lambda child: order.index(child.role)):
            child.stop()
