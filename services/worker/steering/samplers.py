"""From a step's logits to its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from outrider.protocol.base import Int32, int32
from outrider.protocol.steering import MAX_SCORED_IDS
from outrider.worker.kernels.interface import Biases, Kernels, RowState
from outrider.worker.layout import StepInputs
from outrider.worker.steering.guides import Guide, Reach
from outrider.worker.transfers import Array, Mark, Transfers


class Sampler(Protocol):
    @property
    def recordable(self) -> bool: ...

    @property
    def faults(self) -> Mapping[int, str]:
        """Once it has been called: the samples that fail their row, if it gets that far."""

    def __call__(self, logits: Tensor, inputs: StepInputs) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class PlainSampler:
    kernels: Kernels
    state: RowState
    recordable: bool = True
    faults: Mapping[int, str] = field(default_factory=dict)

    def __call__(self, logits: Tensor, inputs: StepInputs) -> Tensor:
        return self.kernels.sample(logits, self.state, inputs.sample_slots, inputs.sample_leads)


class GuidedRow(NamedTuple):
    guide: Guide
    slot: int
    samples: range


class Sight(NamedTuple):
    """Of the rows that watch, as they stood before the step."""

    rows: Sequence[GuidedRow]
    tokens: Array  # From each guide's `known` on.
    computed: Array
    drafts: Array
    arrival: Mark


class SteeredSampler:
    """For one step. It is called once the forward pass is queued, so a GPU works meanwhile."""

    recordable = False

    def __init__(
        self,
        plain: PlainSampler,
        transfers: Transfers,
        blind: Sequence[GuidedRow],
        sights: Sequence[Sight],
    ) -> None:
        self.faults: dict[int, str] = {}
        self._kernels, self._state = plain.kernels, plain.state
        self._transfers = transfers
        self._blind = blind
        self._sights = sights  # At most one.

    def __call__(self, logits: Tensor, inputs: StepInputs) -> Tensor:
        """The other rows meet the same kernel, on the same type, as in any other step."""
        kernels, state, upload = self._kernels, self._state, self._transfers.move_up
        rows = [*self._blind, *(row for sight in self._sights for row in sight.rows)]
        masks = np.empty((len(logits), -(-logits.shape[1] // 32)), np.int32)
        guides, samples = list[Guide](), list[int]()
        for row, reach in self._fill(masks):
            guides += [row.guide] * reach.positions
            samples += row.samples[: reach.positions]
            if reach.problem:
                self.faults[row.samples[reach.positions]] = reach.problem
        slots = inputs.sample_slots.clone()
        skipped = upload(int32(sample for row in rows for sample in row.samples))
        slots[skipped] = slots.new_zeros(())  # Slot 0 is greedy, which costs the least.
        token_ids = kernels.sample(logits, state, slots, inputs.sample_leads)
        if samples:
            at = upload(int32(samples))
            steered = kernels.steer(logits, at, upload(masks[: len(samples)]), self._biases(guides))
            places = inputs.sample_slots[at], inputs.sample_leads[at]
            token_ids[at] = kernels.sample(steered, state, *places)
        return token_ids

    def _fill(self, masks: Int32) -> list[tuple[GuidedRow, Reach]]:
        """The rows' masks lie end to end."""
        reaches = []
        for row in self._blind:
            reaches.append((row, reach := row.guide.fill_alike(masks[: len(row.samples)])))
            masks = masks[reach.positions :]
        for rows, *columns, arrival in self._sights:
            arrival.synchronize()
            for row, tokens, computed, drafts in zip(
                rows, *(column.tolist() for column in columns), strict=True
            ):
                new = max(0, computed + 1 - row.guide.known)  # None in a prefill.
                row.guide.commit(tokens[:new])
                verified = tokens[new : new + min(drafts, len(row.samples) - 1)]
                reaches.append((row, reach := row.guide.fill(masks, verified)))
                masks = masks[reach.positions :]
        return reaches

    def _biases(self, guides: Sequence[Guide]) -> Biases:
        offsets = np.cumsum([0, *(len(guide.biases) for guide in guides)], dtype=np.int32)
        ids = np.concatenate([guide.bias_ids for guide in guides])
        values = np.concatenate([guide.biases for guide in guides])
        return Biases(*map(self._transfers.move_up, (offsets, ids, values)))


@dataclass(frozen=True, slots=True)
class Rehearsal(PlainSampler):
    """On padding rows, it also compiles the kernels of steered rows, and takes their memory."""

    def __call__(self, logits: Tensor, inputs: StepInputs) -> Tensor:
        zeros, (count, vocab) = inputs.sample_slots, logits.shape
        biases = Biases(zeros.new_zeros(count + 1), zeros, zeros.float())
        steered = self.kernels.steer(logits, zeros, zeros.new_ones(count, -(-vocab // 32)), biases)
        self.kernels.score_tokens(logits, zeros, zeros.new_zeros(count, MAX_SCORED_IDS))
        PlainSampler.__call__(self, steered, inputs)
        return PlainSampler.__call__(self, logits, inputs)
