"""Which pages each row holds, and when they may be used again."""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import chain

import numpy as np

from outrider.protocol.base import Int32
from outrider.protocol.steps import Pages
from outrider.scheduler.limits import Limits
from outrider.scheduler.pages import Grants, PagePool
from outrider.scheduler.requests import Request, Row, RowTable
from outrider.scheduler.windows import Window


@dataclass(frozen=True, slots=True)
class _Draining:
    """Pages of an ended row, which a plan in flight may still touch."""

    until_step: int
    pages: list[list[int]]  # For each cache group.


class Memory:
    def __init__(self, limits: Limits, table: RowTable) -> None:
        self.pool = PagePool(limits.pages)  # Of the full group, which alone can run short.
        self._windows = [Window(cache, limits, table) for cache in limits.windows]
        self.pools = [self.pool, *(window.pool for window in self._windows)]
        self._limits = limits
        self._table = table
        self._draining: deque[_Draining] = deque()
        self._grants = Grants()

    @property
    def draining(self) -> bool:
        return bool(self._draining)

    @property
    def has_windows_for_a_row(self) -> bool:
        return all(
            window.has_room(sum(len(ended.pages[group]) for ended in self._draining))
            for group, window in enumerate(self._windows, 1)
        )

    def reusable_hashes(self, request: Request) -> list[bytes]:
        """Of the pages that end before the first position whose logits are needed."""
        if not self._limits.prefix_cache:
            return []
        request.hashes.extend(request.tokens)
        owes_scores = request.score_from < len(request.submit.prompt)
        needed = (request.score_from if owes_scores else len(request.tokens)) - 1
        return request.hashes.hashes[: needed // self._limits.page_size]

    def match(self, hashes: list[bytes]) -> list[int]:
        """The full group's pages, for the longest prefix that every group can continue from."""
        cached = self.pool.match(hashes)
        while self._windows:
            usable = min(window.longest_hit(hashes, len(cached)) for window in self._windows)
            if usable == len(cached):
                break
            del cached[usable:]
        return cached

    def share(self, row: Row, cached: list[int]) -> None:
        self.pool.hold(cached)
        for window in self._windows:
            hashes, prompt = row.request.hashes.hashes, len(row.request.submit.prompt)
            landmarks = len(self.pool.match(hashes)), prompt // self._limits.page_size
            window.seat(row.slot, hashes, len(cached), landmarks)
        self._grant(row, cached)
        self._table.published[row.slot] = len(cached)

    def shortfall(self, row: Row, tokens: int) -> int:
        return self._limits.pages_for(tokens) - len(row.pages)

    def grow(self, row: Row, tokens: int) -> None:
        self._grant(row, self.pool.allocate(self.shortfall(row, tokens)))

    def take_grants(self, slots: Int32, widths: Int32) -> tuple[Pages, ...]:
        """For a plan that writes so much of these rows. Window pages are given only now."""
        for window in self._windows:
            window.cover(slots, widths)
        return self._grants.take(), *(window.grants.take() for window in self._windows)

    def settle(self, slots: Int32) -> None:
        """These rows have computed more."""
        if self._limits.prefix_cache:
            self._publish(slots)
        for window in self._windows:
            window.slide(slots)

    def flush(self) -> None:
        for pool in self.pools:
            pool.flush()

    def _publish(self, slots: Int32) -> None:
        """Offers the prefix cache the pages that these rows have now computed in full."""
        table, size = self._table, self._limits.page_size
        full = table.computed[slots] // size
        for index in np.flatnonzero(full > table.published[slots]):
            row, pages = table.rows[int(slots[index])], int(full[index])
            hashes = row.request.hashes
            hashes.extend(table.tokens[row.slot, : pages * size])
            for page in range(table.published[row.slot], pages):
                self.pool.publish(row.pages[page], hashes.hashes[page])
                for window in self._windows:
                    window.publish(row.slot, page, hashes.hashes[page])
            table.published[row.slot] = pages

    def release(self, row: Row, newest_step: int) -> None:
        pages = [row.pages, *(window.held.pop(row.slot) for window in self._windows)]
        if self._table.pending_width[row.slot]:
            self._draining.append(_Draining(newest_step, pages))
        else:
            self._release(pages)

    def retire(self, step: int) -> None:
        while self._draining and self._draining[0].until_step <= step:
            self._release(self._draining.popleft().pages)

    def audit(self) -> None:
        rows = self._table.rows.values()
        running = [[row.pages for row in rows], *(w.held.values() for w in self._windows)]
        for group, (pool, lists) in enumerate(zip(self.pools, running, strict=True)):
            pool.audit()
            held = Counter(chain(*lists, *(ended.pages[group] for ended in self._draining)))
            assert held == pool.holders, "the holders of a page are miscounted"
        for row in rows:
            full = self._table.computed[row.slot] // self._limits.page_size
            unwritten = row.pages[max(full, self._table.published[row.slot]) :]
            shared = [page for page in unwritten if self.pool.holders[page] > 1]
            assert not shared, "a page to be written is shared"

    def _release(self, pages: list[list[int]]) -> None:
        for pool, own in zip(self.pools, pages, strict=True):
            pool.release(own)

    def _grant(self, row: Row, pages: list[int]) -> None:
        self._grants.add(row.slot, len(row.pages), pages)
        row.pages += pages
        self._table.capacity[row.slot] = len(row.pages) * self._limits.page_size
