"""The tensors of a `torch.save` file, which is mapped. None of its code is ever run.

Whatever outlives the load is a copy, since a mapping would follow later writes to the file.
"""

from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import Tensor

from outrider.errors import UserError
from outrider.worker.formats import Rows, plain
from outrider.worker.weights.sources import Source

_FLOATS = torch.float32, torch.bfloat16, torch.float16


class ArchivedTensors:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            self._tensors: dict[str, Tensor] = {str(n): t.detach() for n, t in tensors.items()}
        except Exception as error:  # A damaged archive fails in many ways.
            raise UserError(
                f"{path} is truncated, or holds more than named tensors ({type(error).__name__})"
            ) from None
        self._unused = set(self._tensors)

    def matrix(self, module: str, outputs: int, inputs: int, heads: int) -> Source:
        return _source(module, self._take(f"{module}.weight", _FLOATS, outputs, inputs))

    def stacked(self, name: str, count: int, outputs: int, inputs: int) -> Source:
        return _source(name, self._take(name, _FLOATS, count, outputs, inputs).flatten(0, 1))

    def tensor(self, name: str, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        return self._take(name, _FLOATS, *shape).clone

    def integers(self, name: str, count: int) -> Tensor:
        return self._take(name, (torch.int64, torch.int32), count).to(torch.int64, copy=True)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def scale(self, name: str) -> float:
        return 1.0

    def unused(self) -> Collection[str]:
        return self._unused

    def _take(self, name: str, types: Collection[torch.dtype], *shape: int) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise UserError(f"{self._path} lacks the tensor {name}")
        if tensor.dtype not in types or tensor.shape != shape:
            raise UserError(
                f"{name} in {self._path} is {tensor.dtype} of shape {list(tensor.shape)}, "
                f"but config.json implies {' or '.join(map(str, types))} of shape {list(shape)}"
            )
        self._unused.discard(name)
        return tensor


def _source(name: str, weight: Tensor) -> Source:
    def read(rows: range, columns: range) -> Rows:
        return Rows.of(weight[rows.start : rows.stop]).columns(columns)

    return Source(name, plain(weight.dtype), len(weight), weight.shape[1], read)
