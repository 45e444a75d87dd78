"""Where kernel calls go: straight to the threads, or into a program for later."""

from collections.abc import Sequence
from typing import Protocol

from outrider.worker.kernels.native.library import Argument, Executor


class Stream(Protocol):
    def call(self, name: str, arguments: Sequence[Argument]) -> None: ...


class Tape:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._calls: list[bytes] = []

    def call(self, name: str, arguments: Sequence[Argument]) -> None:
        self._calls.append(self._executor.encode(name, arguments))

    def program(self) -> bytes:
        return b"".join(self._calls)
