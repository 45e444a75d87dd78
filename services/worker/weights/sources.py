"""What a model's tensors may come from. Nothing is read until a reader is called."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from outrider.worker.formats import Format, Rows, plain


@dataclass(frozen=True, slots=True)
class Source:
    """One [outputs, inputs] matrix."""

    name: str
    format: Format
    outputs: int
    inputs: int
    read: Callable[[int, int], Rows]  # From one row up to another; any thread may call it.

    def section(self, first: int, outputs: int, transposed: bool = False) -> "Source":
        """Some of the rows as a matrix of their own, no longer quantised."""

        def read(start: int, stop: int) -> Rows:
            if transposed:
                return Rows.of(self.read(first, first + outputs).weights().T[start:stop].float())
            return Rows.of(self.read(first + start, first + stop).weights().float())

        shape = (self.inputs, outputs) if transposed else (outputs, self.inputs)
        return Source(self.name, plain(torch.float32), *shape, read)


class Tensors(Protocol):
    def matrix(self, module: str, outputs: int, inputs: int, heads: int) -> Source:
        """FP8 blocks may restart at each of its `heads`."""

    def tensor(self, name: str, shape: tuple[int, ...]) -> Callable[[], Tensor]: ...

    def integers(self, name: str, count: int) -> Tensor: ...

    def __contains__(self, name: str) -> bool: ...

    def scale(self, name: str) -> float:
        """1 if there is none."""

    def unused(self) -> Collection[str]: ...
