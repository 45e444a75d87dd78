"""Weights and caches in torch's own layouts, for the back ends that need no other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.worker.kernels.interface import KvCache, Matrix


class PlainStorage:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        def keep(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self.activation_dtype, copy=True).contiguous()

        return Matrix(keep(weight), None if bias is None else keep(bias), *weight.shape)

    def allocate_cache(self, slots: int, heads: int, dim: int, dtype: torch.dtype) -> KvCache:
        """[slots, heads, dim], and not cleared: attention reads only what has been written."""
        keys, values = (
            torch.empty(slots, heads, dim, dtype=dtype, device=self.device) for _ in range(2)
        )
        return KvCache(keys, values, heads, dim)

    def trim(self, cache_slots: Sequence[range]) -> None:
        """torch's allocator cannot free part of a tensor."""
