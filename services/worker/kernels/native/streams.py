"""Where kernel calls go: straight to the threads, or into a program for later."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch.utils._python_dispatch import TorchDispatchMode

from outrider.worker.kernels.interface import NotRecordable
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


class ViewsOnly(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Fails on any torch operation that computes something, since a replay would skip it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first dispatch imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise NotRecordable(f"the step calls {func}, which is not a native kernel")
        return func(*args, **(kwargs or {}))
