"""A server on a socket that only this user can reach, which ends when this process does."""

import json
import os
import shutil
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from outrider.config import flags
from outrider.config.arguments import parse
from outrider.errors import UserError
from outrider.launch.launcher import READY
from outrider.launch.unix_sockets import socket_folder
from outrider.offline.errors import EngineError

FAILED = "The server failed: "
STOP_TIMEOUT_S = 15.0


class PrivateServer:
    """Once made, it is ready. It also stops when it is collected."""

    def __init__(self, words: Sequence[str]) -> None:
        try:
            keys = parse(words, variables=os.environ)[flags.API_KEY]
        except UserError as error:
            raise EngineError(str(error)) from None
        self.headers = {"Content-Type": "application/json"}
        self.headers |= {"Authorization": f"Bearer {keys[0]}"} if keys else {}
        folder, owner = socket_folder(), os.getpid()
        self.path = os.path.join(folder, "http")
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "outrider.offline.owned", str(owner), self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Under torchrun, each rank's server stands alone.
            env={name: v for name, v in os.environ.items() if name != "TORCHELASTIC_RUN_ID"},
            start_new_session=True,  # A notebook interrupts a cell by signalling its whole group.
        )
        assert process.stdin and process.stdout
        self._stop = weakref.finalize(self, _stop, process, folder, owner)
        self._news = _News(process.stdout)
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(list(words)).encode() + b"\n")
                process.stdin.flush()
            if not self._news.await_ready():
                raise EngineError(
                    self._news.failure or f"the server exited with status {process.wait()}"
                )
            self.address = self._held_open(self.path)
        except BaseException:
            self.stop()
            raise

    def _held_open(self, path: str) -> str:
        """Returns a name for the socket that still works if its temporary folder is removed."""
        if not hasattr(os, "O_PATH") or not os.path.isdir("/proc/self/fd"):
            return path
        descriptor = os.open(path, os.O_PATH)
        # Not closed by `stop`: a late call would then reach whatever has got that number.
        weakref.finalize(self, os.close, descriptor)
        return f"/proc/self/fd/{descriptor}"

    def stop(self) -> None:
        self._stop()

    def lost(self, fault: Exception) -> EngineError:
        """Why a call broke. It may wait, since a launcher gives its reason last of all."""
        if not self._stop.alive:
            return EngineError("the engine has been shut down")
        if self._news.ended.wait(STOP_TIMEOUT_S):
            return EngineError(f"the engine has stopped: {self._news.failure or 'it was killed'}")
        return EngineError(f"the engine did not answer: {type(fault).__name__}: {fault}")


class _News:
    """What the launcher says. It is read to the end, or a plug-in's prints would fill the pipe."""

    def __init__(self, output: IO[bytes]) -> None:
        self.failure = ""
        self.ended = threading.Event()
        self._ready = False
        self._settled = threading.Event()
        threading.Thread(target=self._read, args=(output,), daemon=True).start()

    def await_ready(self) -> bool:
        self._settled.wait()
        return self._ready

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in (data.decode(errors="replace") for data in output):
                if READY in line:
                    self._ready = True
                    self._settled.set()
                elif line.startswith(FAILED):
                    self.failure = line.removeprefix(FAILED).strip()
        self.ended.set()
        self._settled.set()


def _stop(process: subprocess.Popen[bytes], folder: str, owner: int) -> None:
    if os.getpid() != owner:  # A fork's exit must not end its parent's server.
        return
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_TIMEOUT_S)
    process.kill()
    process.wait()
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()
    shutil.rmtree(folder, ignore_errors=True)
