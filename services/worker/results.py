"""From a step's downloaded arrays to its `Result`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from outrider.protocol.base import Int32, Int64
from outrider.protocol.scores import MAX_TOP_LOGPROBS, Scores
from outrider.protocol.steps import Header, PromptScores, Result, RowError
from outrider.worker.transfers import Array, Download

NOT_FINITE = "the model's logits are not finite; --dtype bfloat16 or float32 has more range"


@dataclass(frozen=True, slots=True)
class Labels:
    """Whose rows these are, noted at launch: a later plan may reuse the slots meanwhile."""

    slots: Int32
    admissions: Int64
    top_counts: Int32


@dataclass(frozen=True, slots=True)
class Launched:
    """`download` holds the positions, then four arrays for `sampled` and for each of `scored`."""

    header: Header
    dp_group: int
    sampled: Labels
    scored: Sequence[Labels]  # A slice of one request's prompt in each.
    download: Download

    def result(self) -> Result:
        arrays = iter(self.download.arrays)
        rows = len(self.sampled.slots)
        positions = next(arrays)[:rows]
        scores = _scores(self.sampled, arrays)
        errors = _errors(self.sampled, scores)
        prompt_scores = []
        for labels in self.scored:
            part = _scores(labels, arrays)
            errors += _errors(labels, part)[:1]
            prompt_scores.append(
                PromptScores(int(labels.slots[0]), int(labels.admissions[0]), part)
            )
        none = np.zeros(rows, np.int32)
        return Result(
            epoch=self.header.epoch,
            step=self.header.step,
            dp_group=self.dp_group,
            duration_us=round(self.download.duration_s() * 1e6),
            slots=self.sampled.slots,
            admissions=self.sampled.admissions,
            positions=positions,
            counts=none + 1,
            drafted=none,
            accepted=none,
            scores=scores,
            prompt_scores=tuple(prompt_scores),
            errors=tuple(errors),
        )


def _scores(labels: Labels, arrays: Iterator[Array]) -> Scores:
    token_ids, chosen, top_ids, top_values = (next(arrays)[: len(labels.slots)] for _ in range(4))
    wanted = np.arange(MAX_TOP_LOGPROBS) < labels.top_counts[:, None]
    return Scores(token_ids, chosen, labels.top_counts, top_ids[wanted], top_values[wanted])


def _errors(labels: Labels, scores: Scores) -> list[RowError]:
    return [
        RowError(int(labels.slots[row]), int(labels.admissions[row]), NOT_FINITE)
        for row in np.flatnonzero(~np.isfinite(scores.logprobs))
    ]
