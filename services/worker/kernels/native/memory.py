"""Host memory for the native kernels, mapped directly so that its paging is under control."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.lazy_memory import reserve

HUGE_PAGE = 2 << 20
BLOCK_BYTES = 64 << 20


def untouched(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written."""
    count = math.prod(shape)
    return torch.frombuffer(reserve(count * dtype.itemsize), dtype=dtype, count=count).view(shape)


class WeightArena:
    """Lays matrices end to end on huge pages, which makes streaming them markedly faster."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            block = reserve(max(size, BLOCK_BYTES) + HUGE_PAGE, huge_pages=True)
            whole = torch.frombuffer(block, dtype=torch.uint8)
            self._free = whole[-whole.data_ptr() % HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)


class BufferPool:
    """Activations. A buffer is handed out again once its tensor has gone, but never unmapped.

    So addresses in a recording stay valid, and its layers reuse the same few cache-warm buffers.
    """

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = 1 << max(12, (count * dtype.itemsize - 1).bit_length())
        idle = self._idle[size]
        buffer = idle.pop() if idle else reserve(size)
        lease = np.frombuffer(buffer, np.uint8)  # Lives as long as any view of the tensor.
        weakref.finalize(lease, idle.append, buffer).atexit = False
        return torch.frombuffer(lease, dtype=dtype)[:count].view(shape)
