"""Which pages each row holds, and when they may be used again."""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from outrider.protocol.base import Int32, int32
from outrider.protocol.steps import Pages
from outrider.scheduler.limits import Limits
from outrider.scheduler.pages import PagePool
from outrider.scheduler.requests import Request, Row, RowTable


@dataclass(frozen=True, slots=True)
class _Draining:
    """Pages of an ended row, which a plan in flight may still touch."""

    until_step: int
    pages: list[int]


class Memory:
    def __init__(self, limits: Limits, table: RowTable) -> None:
        self.pool = PagePool(limits.pages)
        self._limits = limits
        self._table = table
        self._draining: deque[_Draining] = deque()
        self._granted: tuple[list[int], list[int], list[int]] = ([], [], [])

    @property
    def draining(self) -> bool:
        return bool(self._draining)

    def reusable_hashes(self, request: Request) -> list[bytes]:
        """Of the pages that end before the first position whose logits are needed."""
        if not self._limits.prefix_cache:
            return []
        request.hashes.extend(request.tokens)
        owes_scores = request.score_from < len(request.submit.prompt)
        needed = (request.score_from if owes_scores else len(request.tokens)) - 1
        return request.hashes.hashes[: needed // self._limits.page_size]

    def share(self, row: Row, cached: list[int]) -> None:
        self.pool.hold(cached)
        self._grant(row, cached)
        self._table.published[row.slot] = len(cached)

    def shortfall(self, row: Row, tokens: int) -> int:
        return self._limits.pages_for(tokens) - len(row.pages)

    def grow(self, row: Row, tokens: int) -> None:
        self._grant(row, self.pool.allocate(self.shortfall(row, tokens)))

    def take_grants(self) -> Pages:
        granted, self._granted = self._granted, ([], [], [])
        return Pages(*map(int32, granted))

    def publish(self, slots: Int32) -> None:
        """Offers the prefix cache the pages that these rows have now computed in full."""
        if not self._limits.prefix_cache:
            return
        table, size = self._table, self._limits.page_size
        full = table.computed[slots] // size
        for index in np.flatnonzero(full > table.published[slots]):
            row, pages = table.rows[int(slots[index])], int(full[index])
            hashes = row.request.hashes
            hashes.extend(table.tokens[row.slot, : pages * size])
            for page in range(table.published[row.slot], pages):
                self.pool.publish(row.pages[page], hashes.hashes[page])
            table.published[row.slot] = pages

    def release(self, row: Row, newest_step: int) -> None:
        if self._table.pending_width[row.slot]:
            self._draining.append(_Draining(newest_step, row.pages))
        else:
            self.pool.release(row.pages)

    def retire(self, step: int) -> None:
        while self._draining and self._draining[0].until_step <= step:
            self.pool.release(self._draining.popleft().pages)

    def audit(self) -> None:
        self.pool.audit()
        rows = self._table.rows.values()
        holders: list[Row | _Draining] = [*rows, *self._draining]
        held = Counter(page for holder in holders for page in holder.pages)
        assert held == self.pool.holders, "the holders of a page are miscounted"
        for row in rows:
            unwritten = row.pages[self._table.computed[row.slot] // self._limits.page_size :]
            assert all(held[page] == 1 for page in unwritten), "a page to be written is shared"

    def _grant(self, row: Row, pages: list[int]) -> None:
        slots, indices, granted = self._granted
        slots += [row.slot] * len(pages)
        indices += range(len(row.pages), len(row.pages) + len(pages))
        granted += pages
        row.pages += pages
        self._table.capacity[row.slot] = len(row.pages) * self._limits.page_size
