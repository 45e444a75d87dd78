"""From a step's downloaded arrays to its `Result`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider.protocol.base import Int32, Int64, runs
from outrider.protocol.scores import MAX_TOP_LOGPROBS, Scores
from outrider.protocol.steps import Header, PromptScores, Result, RowError
from outrider.worker.transfers import Array, Mark

NOT_FINITE = "the model's logits are not finite; --dtype bfloat16 or float32 has more range"


@dataclass(frozen=True, slots=True)
class Labels:
    """Whose rows these are, noted at launch: a later plan may reuse the slots meanwhile."""

    slots: Int32
    admissions: Int64
    top_counts: Int32
    samples: Int32  # The entries that each has in the arrays of scores.


class Marks(NamedTuple):
    start: Mark
    sampled: Mark
    end: Mark


@dataclass(frozen=True, slots=True)
class Launched:
    """`arrays` holds the columns of `Accepted`, then four for `rows` and for each of `scored`."""

    header: Header
    dp_group: int
    rows: Labels
    scored: Sequence[Labels]  # A slice of one request's prompt in each.
    arrays: Sequence[Array]
    marks: Marks

    def arrived(self) -> bool:
        return self.marks.end.query()

    def result(self) -> Result:
        arrays, rows, (start, sampled, end) = iter(self.arrays), self.rows, self.marks
        positions, counts, drafted = (next(arrays)[: len(rows.slots)] for _ in range(3))
        scores, sound, errors = _scores(rows, counts, arrays)
        prompt_scores = []
        for labels in self.scored:
            part, _, faults = _scores(labels, labels.samples, arrays)
            errors += faults
            prompt_scores.append(
                PromptScores(int(labels.slots[0]), int(labels.admissions[0]), part)
            )
        sampling = rows.samples > 0
        return Result(
            epoch=self.header.epoch,
            step=self.header.step,
            dp_group=self.dp_group,
            ended_us=time.time_ns() // 1000,
            duration_us=round(1000 * start.elapsed_time(end)),
            draft_us=round(1000 * sampled.elapsed_time(end)),
            slots=rows.slots[sampling],
            admissions=rows.admissions[sampling],
            positions=positions[sampling],
            counts=sound[sampling],
            drafted=drafted[sampling],
            accepted=np.maximum(counts[sampling] - 1, 0),
            scores=scores,
            prompt_scores=tuple(prompt_scores),
            errors=tuple(errors),
        )


def _scores(
    labels: Labels, counts: Int32, arrays: Iterator[Array]
) -> tuple[Scores, Int32, list[RowError]]:
    """Each row's first `counts` entries, up to any that is not finite; and how many those are."""
    owners, places = runs(labels.samples)
    token_ids, chosen, top_ids, top_values = (next(arrays)[: len(owners)] for _ in range(4))
    sound, faults = counts.copy(), ~np.isfinite(chosen)
    np.minimum.at(sound, owners[faults], places[faults])
    kept = places < sound[owners]
    top_counts = labels.top_counts[owners[kept]]
    tops = np.arange(MAX_TOP_LOGPROBS) < top_counts[:, None]
    errors = [
        RowError(int(labels.slots[row]), int(labels.admissions[row]), NOT_FINITE)
        for row in np.flatnonzero(sound < counts)
    ]
    columns = token_ids[kept], chosen[kept], top_counts, top_ids[kept][tops], top_values[kept][tops]
    return Scores(*columns), sound, errors
