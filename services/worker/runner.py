"""Running a plan: forward, sample and score, eagerly or as a recorded step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import structlog
import torch
from torch import Tensor

from outrider.protocol.base import Int32
from outrider.protocol.codec import ProtocolError
from outrider.protocol.scores import SCORE_ROWS
from outrider.protocol.steps import Chunk, Plan, Trim
from outrider.worker.decoder import Model
from outrider.worker.kernels.interface import Kernels, NotRecordable, Recording, RowState
from outrider.worker.layout import Layout, Shape, StepInputs, lay_out
from outrider.worker.results import Labels, Launched
from outrider.worker.state import Slots
from outrider.worker.transfers import Transfers

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class _Replay:
    inputs: Tensor
    recording: Recording[list[Tensor]]


class Runner:
    def __init__(
        self, model: Model, kernels: Kernels, state: RowState, transfers: Transfers, dp_group: int
    ) -> None:
        self._model = model
        self._kernels = kernels
        self._state = state
        self._transfers = transfers
        self._dp_group = dp_group
        self._slots = Slots(state, transfers)
        self._replays: dict[Shape, _Replay] = {}
        self._recordable = True

    def launch(self, plan: Plan) -> Launched:
        """Queues the step on the device, and returns without waiting for it."""
        if plan.header.verify_k or plan.header.draft_k:
            raise ProtocolError("the plan speculates, but this worker has no drafter")
        download = self._transfers.start_step()
        self._slots.apply(plan)
        layout = lay_out(plan, self._dp_group)
        replayed = plan.header.replay and self.record(layout.shape)
        outputs, scored = (self._replay(layout), []) if replayed else self._run(plan, layout)
        sampled = self._labels(layout.sampled)
        return Launched(plan.header, self._dp_group, sampled, scored, download(outputs))

    def trim(self, trim: Trim) -> None:
        self._kernels.trim([_slot_ranges(pages, self._state.page_size) for pages in trim.pages])

    def record(self, shape: Shape) -> bool:
        """Records steps of this shape, once. False if this model can only run eagerly."""
        if self._recordable and shape not in self._replays:
            packed, step = self._padding_step(shape)
            try:
                self._replays[shape] = _Replay(packed, self._kernels.record(step))
            except NotRecordable as error:
                log.warning("Decode steps run unrecorded, which is slower", reason=str(error))
                self._recordable = False
        return self._recordable

    def rehearse(self, shape: Shape) -> None:
        """Runs a step of nothing but padding, which compiles its kernels and takes its memory."""
        self._padding_step(shape)[1]()

    def rehearse_replays(self) -> None:
        """Runs each recording once on its padding rows, since a graph is uploaded at first use."""
        for replay in self._replays.values():
            replay.recording.replay()

    def _padding_step(self, shape: Shape) -> tuple[Tensor, Callable[[], list[Tensor]]]:
        packed = torch.zeros(sum(shape.sections), dtype=torch.int32, device=self._kernels.device)
        inputs = shape.unpack(packed)
        return packed, lambda: self._sample(self._forward(inputs, shape), inputs)

    def _replay(self, layout: Layout) -> list[Tensor]:
        replay = self._replays[layout.shape]
        self._transfers.upload_into(replay.inputs, layout.packed)
        replay.recording.replay()
        return replay.recording.outputs

    def _run(self, plan: Plan, layout: Layout) -> tuple[list[Tensor], list[Labels]]:
        inputs = layout.shape.unpack(self._transfers.upload(layout.packed))
        hidden = self._forward(inputs, layout.shape)
        outputs, scored = self._sample(hidden, inputs), []
        offset = 0
        for chunk in plan.chunks:
            for labels, tensors in self._score_prompt(chunk, hidden[offset : offset + chunk.width]):
                scored.append(labels)
                outputs += tensors
            offset += chunk.width
        return outputs, scored

    def _forward(self, inputs: StepInputs, shape: Shape) -> Tensor:
        batch = self._kernels.advance(
            self._state, inputs.slots, inputs.offsets, shape.tokens, shape.widest
        )
        return self._model.hidden_states(batch)

    def _sample(self, hidden: Tensor, inputs: StepInputs) -> list[Tensor]:
        kernels, state, slots = self._kernels, self._state, inputs.sample_slots
        logits = self._model.logits(kernels.gather(hidden, inputs.sample_tokens))
        token_ids = kernels.sample(logits, state, slots)
        logprobs = kernels.score(logits, token_ids, state, slots)
        return [kernels.append(state, slots, token_ids), token_ids, *logprobs]

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> Iterator[tuple[Labels, list[Tensor]]]:
        stop = chunk.score_start + chunk.score_width
        for start in range(chunk.score_start, stop, SCORE_ROWS):
            end = min(start + SCORE_ROWS, stop)
            labels = self._labels(np.full(end - start, chunk.slot, np.int32))
            token_ids = self._state.tokens[chunk.slot, start + 1 : end + 1]
            logits = self._model.logits(hidden[start - chunk.start : end - chunk.start])
            slots = self._transfers.upload(labels.slots)
            yield labels, [token_ids, *self._kernels.score(logits, token_ids, self._state, slots)]

    def _labels(self, slots: Int32) -> Labels:
        return Labels(slots, self._slots.admissions[slots], self._slots.top_counts[slots])


def _slot_ranges(pages: Int32, size: int) -> list[range]:
    runs = np.split(pages, np.flatnonzero(np.diff(pages) != 1) + 1) if len(pages) else []
    return [range(int(run[0]) * size, int(run[-1] + 1) * size) for run in runs]
