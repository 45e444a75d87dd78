"""A worker whose KV is a hash of the prefix, so a wrong, shared or freed page changes a token."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from outrider.protocol.base import int32
from outrider.protocol.scores import Scores
from outrider.protocol.steps import Admit, Plan, PromptScores, Result, RowError, Trim
from outrider.scheduler.limits import Limits

POISON_SEED = 13  # Rows with this seed fail when they sample.

Page = tuple[int, int]  # Its cache group, and its number there.


def kv_entry(before: Sequence[int], token: int) -> int:
    """Depends on the whole context, as attention does."""
    return hash((token, *before))


def next_token(kv: Sequence[int], seed: int, vocab_size: int) -> int:
    return hash((seed, kv[-1])) % vocab_size


def logprob(kv_before: int, token: int) -> float:
    return -float(hash((kv_before, token)) % 1000)


def scores(token_ids: Sequence[int], logprobs: Sequence[float]) -> Scores:
    none = np.zeros(len(token_ids), np.int32)
    values = np.array(logprobs, np.float32)
    return Scores(int32(token_ids), values, none, none[:0], values[:0])


@dataclass(slots=True)
class _Row:
    admit: Admit
    tokens: list[int]
    computed: int
    pages: dict[tuple[int, int], int] = field(default_factory=dict)  # By group and index.


class FakeWorker:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._rows: dict[int, _Row] = {}
        self._cache: dict[tuple[Page, int], int] = {}

    def run(self, plan: Plan) -> tuple[Result, set[Page]]:
        """The step's result, and the pages that it read or wrote."""
        self._apply(plan)
        spans = [(chunk.slot, chunk.width) for chunk in plan.chunks]
        spans += [(slot, 1) for slot in plan.decodes.tolist()]
        for chunk in plan.chunks:
            assert self._rows[chunk.slot].computed == chunk.start
        touched: set[Page] = set()
        kv = {slot: self._forward(self._rows[slot], width, touched) for slot, width in spans}

        prompt_scores = []
        for chunk in plan.chunks:
            row = self._rows[chunk.slot]
            if positions := range(chunk.score_start, chunk.score_start + chunk.score_width):
                ids = [row.tokens[p + 1] for p in positions]
                values = [logprob(kv[chunk.slot][p], row.tokens[p + 1]) for p in positions]
                scored = PromptScores(chunk.slot, row.admit.admission, scores(ids, values))
                prompt_scores.append(scored)

        slots = [chunk.slot for chunk in plan.chunks if chunk.samples] + plan.decodes.tolist()
        rows = [self._rows[slot] for slot in slots]
        for slot, row in zip(slots, rows, strict=True):
            assert row.computed == len(row.tokens), "a row samples before its tokens are computed"
            row.tokens.append(
                next_token(kv[slot], row.admit.sampling.seed, self._limits.vocab_size)
            )
        ids = [row.tokens[-1] for row in rows]
        none = np.zeros(len(rows), np.int32)
        result = Result(
            epoch=plan.header.epoch,
            step=plan.header.step,
            dp_group=0,
            duration_us=0,
            slots=int32(slots),
            admissions=np.array([row.admit.admission for row in rows], np.int64),
            positions=int32(row.computed for row in rows),
            counts=none + 1,
            drafted=none,
            accepted=none,
            scores=scores(ids, [logprob(kv[s][-1], t) for s, t in zip(slots, ids, strict=True)]),
            prompt_scores=tuple(prompt_scores),
            errors=tuple(
                RowError(row.admit.slot, row.admit.admission, "poisoned")
                for row in rows
                if row.admit.sampling.seed == POISON_SEED
            ),
        )
        return result, touched

    def trim(self, trim: Trim) -> None:
        lost = {(group, page) for group, pages in enumerate(trim.pages) for page in pages.tolist()}
        self._cache = {place: kv for place, kv in self._cache.items() if place[0] not in lost}

    def _apply(self, plan: Plan) -> None:
        for slot in plan.release.tolist():
            del self._rows[slot]
        for admit in plan.admit:
            assert admit.slot not in self._rows, "a slot is admitted to without being released"
            self._rows[admit.slot] = _Row(admit, admit.tokens.tolist(), admit.computed)
        sizes = self._limits.pages, *(cache.pages for cache in self._limits.windows)
        for group, (new, size) in enumerate(zip(plan.pages, sizes, strict=True)):
            for slot, index, page in np.stack([new.slots, new.indices, new.pages], 1).tolist():
                assert 1 <= page <= size
                self._rows[slot].pages[group, index] = page

    def _forward(self, row: _Row, width: int, touched: set[Page]) -> list[int]:
        def place(group: int, position: int) -> tuple[Page, int]:
            index, offset = divmod(position, self._limits.page_size)
            touched.add(page := (group, row.pages.get((group, index), 0)))
            return page, offset

        start, windows = row.computed, self._limits.windows
        kv = [self._cache.get(place(0, position), 0) for position in range(start)]
        for group, cache in enumerate(windows, 1):
            for position in range(max(0, start - cache.window + 1), start):
                assert self._cache.get(place(group, position)) == kv[position], "a window is wrong"
        for position in range(start, start + width):
            kv.append(kv_entry(kv, row.tokens[position]))
            for group in range(1 + len(windows)):
                assert place(group, position)[0][1], "a position has no page"
                self._cache[place(group, position)] = kv[-1]
        row.computed += width
        return kv
