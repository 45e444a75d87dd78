"""Seeded inputs for kernels, equal in value for every back end on a device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from outrider.protocol.settings import ModelSpec
from outrider.worker.kernels.interface import Batch, Kernels, RowState
from outrider.worker.state import new_state

PAGE_SIZE = 16
SPARE_POSITIONS = 32  # Timing `advance` moves its rows on.


@dataclass(frozen=True, slots=True)
class Scale:
    model: ModelSpec
    rows: int  # Of a decode batch.
    context: int  # Of each of them.
    tokens: int  # Of a prefill.
    runs: int  # Timed calls of each kernel.
    skipped_pages: int = 0  # At the start of each cache.


class Inputs:
    def __init__(self, kernels: Kernels, dtype: torch.dtype, scale: Scale) -> None:
        self.kernels = kernels
        self.dtype = dtype
        self.scale = scale
        self.model = scale.model
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def stored(self, *shape: int, size: float = 1.0) -> Tensor:
        """Normal noise in the weights' type."""
        noise = torch.randn(shape, generator=self._generator, device=self.kernels.device)
        return noise.mul_(size).to(self.dtype)

    def activations(self, *shape: int, size: float = 1.0) -> Tensor:
        return self.stored(*shape, size=size).to(self.kernels.activation_dtype)

    def ints(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.kernels.device)

    def indices(self, count: int, below: int) -> Tensor:
        device = self.kernels.device
        return torch.randint(below, (count,), generator=self._generator, device=device).int()

    def state(self, rows: int, context: int) -> RowState:
        """Slots 1 to `rows` have random tokens, seeds of their own, and pages in random order."""
        device = self.kernels.device
        state = new_state(rows + 1, context + SPARE_POSITIONS, PAGE_SIZE, device)
        pages = state.page_table[1:]
        order = torch.randperm(pages.numel(), generator=self._generator, device=device)
        pages.copy_(order.view_as(pages) + 1 + self.scale.skipped_pages)
        state.tokens.random_(self.model.vocab_size, generator=self._generator)
        state.seed.random_(generator=self._generator)
        return state

    def batch(self, state: RowState, first_slot: int, widths: Sequence[int], padding: int) -> Batch:
        slots = self.ints([*range(first_slot, first_slot + len(widths)), *[0] * padding])
        offsets = self.ints(accumulate([*widths, *[0] * padding], initial=0))
        return self.kernels.advance(state, slots, offsets, sum(widths) + padding, max(1, *widths))
