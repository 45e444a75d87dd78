"""From a step's downloaded arrays to its `Result`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider.protocol.base import Int32, Int64, int32, runs
from outrider.protocol.scores import MAX_TOP_LOGPROBS, Scores
from outrider.protocol.steering import MAX_SCORED_IDS
from outrider.protocol.steps import Header, PromptScores, Result, RowError
from outrider.worker.transfers import Array, Mark

NOT_FINITE = "the model's logits are not finite; --dtype bfloat16 or float32 has more range"


class Asked(NamedTuple):
    """The entries whose rows have `scored_ids`."""

    entries: Int32
    token_ids: Int32  # [entries, MAX_SCORED_IDS], padded with zeros.


@dataclass(frozen=True, slots=True)
class Labels:
    """Whose rows these are, noted at launch: a later plan may reuse the slots meanwhile."""

    slots: Int32
    admissions: Int64
    top_counts: Int32
    samples: Int32  # The entries that each has in the arrays of scores.
    scored_ids: Mapping[int, Int32]  # By row, for those that have any.

    def asked(self) -> list[Asked]:
        """At most one."""
        if not self.scored_ids:
            return []
        owners, _ = runs(self.samples)
        entries = np.flatnonzero(np.isin(owners, list(self.scored_ids))).astype(np.int32)
        padded = np.zeros((len(self.slots), MAX_SCORED_IDS), np.int32)
        for row, ids in self.scored_ids.items():
            padded[row, : len(ids)] = ids
        return [Asked(entries, padded[owners[entries]])]


class Marks(NamedTuple):
    start: Mark
    sampled: Mark
    end: Mark


@dataclass(frozen=True, slots=True)
class Launched:
    """`arrays` holds the columns of `Accepted`, then four for `rows` and for each of `scored`.

    A fifth follows the four of any that has `scored_ids`.
    """

    header: Header
    dp_group: int
    rows: Labels
    scored: Sequence[Labels]  # A slice of one request's prompt in each.
    faults: Mapping[int, str]  # By entry of `rows`.
    arrays: Sequence[Array]
    marks: Marks

    def arrived(self) -> bool:
        return self.marks.end.query()

    def result(self) -> Result:
        arrays, rows, (start, sampled, end) = iter(self.arrays), self.rows, self.marks
        positions, counts, drafted = (next(arrays)[: len(rows.slots)] for _ in range(3))
        scores, sound, errors = _scores(rows, counts, self.faults, arrays)
        prompt_scores = []
        for labels in self.scored:
            part, _, faults = _scores(labels, labels.samples, {}, arrays)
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
    labels: Labels, counts: Int32, faults: Mapping[int, str], arrays: Iterator[Array]
) -> tuple[Scores, Int32, list[RowError]]:
    """Each row's first `counts` entries, up to any that is faulty; and how many those are."""
    owners, places = runs(labels.samples)
    token_ids, chosen, top_ids, top_values = (next(arrays)[: len(owners)] for _ in range(4))
    sound, errors = counts.copy(), []
    problems = dict.fromkeys(np.flatnonzero(~np.isfinite(chosen)).tolist(), NOT_FINITE)
    for entry, problem in sorted({**problems, **faults}.items()):
        if places[entry] < sound[row := owners[entry]]:
            sound[row] = places[entry]
            errors.append(RowError(int(labels.slots[row]), int(labels.admissions[row]), problem))
    kept = places < sound[owners]
    top_counts = labels.top_counts[owners[kept]]
    tops = np.arange(MAX_TOP_LOGPROBS) < top_counts[:, None]
    for entries, ids in labels.asked():
        top_ids = _widened(top_ids, entries, ids)
        top_values = _widened(top_values, entries, next(arrays))
        asked = int32(len(labels.scored_ids.get(row, ())) for row in owners[kept].tolist())
        tops = np.hstack([tops, np.arange(MAX_SCORED_IDS) < asked[:, None]])
        top_counts += asked
    columns = token_ids[kept], chosen[kept], top_counts, top_ids[kept][tops], top_values[kept][tops]
    return Scores(*columns), sound, errors


def _widened(array: Array, rows: Int32, more: Array) -> Array:
    wide = np.pad(array, [(0, 0), (0, more.shape[1])])
    wide[rows, array.shape[1] :] = more
    return wide
