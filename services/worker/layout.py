"""The one batch builder: every step, mixed, padded or empty, gets its shape here."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outrider.protocol.base import Int32, int32
from outrider.protocol.steps import Plan


class StepInputs(NamedTuple):
    slots: Tensor  # [rows]
    offsets: Tensor  # [rows + 1]
    sample_slots: Tensor  # [samples]
    sample_tokens: Tensor  # [samples]: the token whose hidden state gives the logits.


@dataclass(frozen=True, slots=True)
class Shape:
    """All that a recording depends on. Each count includes padding."""

    rows: int
    tokens: int
    samples: int
    widest: int  # Tokens in one row.

    @staticmethod
    def decode(rows: int) -> "Shape":
        return Shape(rows, rows, rows, 1)

    @property
    def sections(self) -> list[int]:
        return [self.rows, self.rows + 1, self.samples, self.samples]

    def unpack(self, packed: Tensor) -> StepInputs:
        return StepInputs(*packed.split_with_sizes(self.sections))


@dataclass(frozen=True, slots=True)
class Layout:
    shape: Shape
    packed: Int32  # The fields of `StepInputs`, end to end, so that they upload as one.
    sampled: Int32  # Slots of the real rows among the samples, which come first.


def lay_out(plan: Plan, dp_group: int) -> Layout:
    """Chunks, then decode rows, then padding rows of length zero in slot 0."""
    header, chunks = plan.header, plan.chunks
    rows = header.padded_rows
    real = len(chunks) + len(plan.decodes)
    slots, widths = np.zeros((2, rows), np.int32)
    samples = np.ones(rows, np.bool_)
    for row, chunk in enumerate(chunks):
        slots[row], widths[row], samples[row] = chunk.slot, chunk.width, chunk.samples
    slots[len(chunks) : real] = plan.decodes
    widths[len(chunks) : real] = header.verify_k + 1
    ends = widths.cumsum(dtype=np.int32)
    sample_slots, last_tokens = slots[samples], np.maximum(ends[samples] - 1, 0)
    widest = int(widths.max(initial=header.verify_k + 1))
    shape = Shape(rows, header.passes[0].group_tokens[dp_group], len(sample_slots), widest)
    assert not rows or ends[-1] <= shape.tokens, "the header counts fewer tokens than the rows hold"
    packed = np.concatenate([slots, int32([0]), ends, sample_slots, last_tokens])
    return Layout(shape, packed, sample_slots[: len(sample_slots) - (rows - real)])
