"""Which pages each row holds, and when they may be used again."""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import chain

import numpy as np

from outrider.protocol.base import Int32, int32, runs
from outrider.protocol.handover import Expect
from outrider.protocol.steps import Pages
from outrider.scheduler.limits import Limits
from outrider.scheduler.pages import Grants, PagePool
from outrider.scheduler.requests import Row, RowTable
from outrider.scheduler.snapshot import DrainingSnapshot, MemorySnapshot
from outrider.scheduler.windows import Window

# A running row's output enters the prefix cache in runs of this length, which is cheaper.
PUBLISHING_LAG_TOKENS = 256


@dataclass(frozen=True, slots=True)
class _Draining:
    """Pages of an ended row, which a plan in flight may still touch."""

    until_step: int
    group: int
    pages: list[list[int]]  # For each cache group.


class Memory:
    """A replica's. Each DP group, here just `group`, has a pool in each cache group."""

    def __init__(self, limits: Limits, table: RowTable) -> None:
        self.full = [PagePool(limits.pages) for _ in range(limits.groups)]  # Only these run short.
        self._windows = [Window(cache, limits, table) for cache in limits.windows]
        self.pools = list(zip(self.full, *(window.pools for window in self._windows), strict=True))
        self._limits = limits
        self._table = table
        self._draining: deque[_Draining] = deque()
        self._grants = Grants(limits.groups, limits.group_slots)
        self._newest_step = 0
        # A window's pages would have slid away by then.
        self._publishing_lag = 0 if self._windows else PUBLISHING_LAG_TOKENS // limits.page_size

    def is_draining(self, group: int) -> bool:
        return any(ended.group == group for ended in self._draining)

    def has_windows_for(self, group: int, rows: int) -> bool:
        ended = [each.pages for each in self._draining if each.group == group]
        return all(
            window.has_room(rows, sum(len(pages[cache]) for pages in ended))
            for cache, window in enumerate(self._windows, 1)
        )

    def match(self, group: int, hashes: list[bytes]) -> list[int]:
        """The full pages of the longest prefix that every cache group can continue from."""
        cached = self.full[group].match(hashes)
        while self._windows:
            usable = min(window.longest_hit(group, hashes, len(cached)) for window in self._windows)
            if usable == len(cached):
                break
            del cached[usable:]
        return cached

    def seat(self, row: Row, cached: list[int], filled: int) -> None:
        """Holds pages for its known tokens. Its first `filled` positions will not be computed."""
        (pool := self.full[row.group]).hold(cached)
        request, limits = row.request, self._limits
        for window in self._windows:
            hashes, prompt = request.hashes.hashes, len(request.submit.prompt)
            landmarks = len(pool.match(hashes)), prompt // limits.page_size
            window.seat(row.slot, hashes, len(cached), filled, landmarks)
        row.pages += cached + pool.allocate(limits.pages_for(len(request.tokens)) - len(cached))
        self._table.capacity[row.slot] = len(row.pages) * limits.page_size
        self._table.published[row.slot] = len(cached)

    def unfilled(self, row: Row, filled: int) -> Expect:
        """What must be written for those positions to hold, beyond what the prefix cache gave."""
        size, hit = self._limits.page_size, int(self._table.published[row.slot])
        held = [(0, row.pages), *(window.pages_of(row.slot) for window in self._windows)]
        starts = tuple(max(first, hit) * size for first, _ in held)
        end = self._limits.pages_for(filled)
        pages = tuple(int32(own[max(0, hit - first) : end - first]) for first, own in held)
        return Expect(row.request.submit.key, starts, filled, pages)

    def announce(self, row: Row) -> None:
        """Puts the pages that it was seated with in the next plan."""
        self._grants.add(row.slot, 0, row.pages)
        for window in self._windows:
            window.grants.add(row.slot, *window.pages_of(row.slot))

    def grow(self, row: Row, pages: int) -> None:
        """By so many."""
        new = self.full[row.group].allocate(pages)
        self._grants.add(row.slot, len(row.pages), new)
        row.pages += new
        self._table.capacity[row.slot] = len(row.pages) * self._limits.page_size

    def grow_all(self, slots: Int32, counts: Int32) -> list[int]:
        """The same for many rows, in ascending slots. Returns the groups that lack the room.

        No row of such a group grows.
        """
        table, groups = self._table, slots // self._limits.group_slots
        needs = np.bincount(groups, counts).astype(int).tolist()
        short = [group for group, need in enumerate(needs) if need > self.full[group].available]
        pages: list[int] = []
        for group, need in enumerate(needs):
            if need and group not in short:
                pages += self.full[group].allocate(need)
        if short:
            slots, counts = (column[~np.isin(groups, short)] for column in (slots, counts))
        owners, places = slots.repeat(counts), runs(counts)[1]
        for slot, page in zip(owners.tolist(), pages, strict=True):
            table.rows[slot].pages.append(page)
        indices = table.capacity[owners] // self._limits.page_size + places
        self._grants.add_columns(owners, indices, pages)
        table.capacity[slots] += counts * self._limits.page_size
        return short

    def take_grants(self, step: int, slots: Int32, widths: Int32) -> list[tuple[Pages, ...]]:
        """For each group's plan, in a step that writes so much of these rows.

        Window pages are given only now.
        """
        self._newest_step = step
        for window in self._windows:
            window.cover(slots, widths)
        grants = self._grants, *(window.grants for window in self._windows)
        return list(zip(*(each.take() for each in grants), strict=True))

    def settle(self, slots: Int32, prefilled: int) -> None:
        """These rows have computed more, so many of the first by prefilling."""
        if self._limits.prefix_cache:
            table = self._table
            due = table.computed[slots] // self._limits.page_size - table.published[slots]
            due[prefilled:] -= self._publishing_lag
            for slot in slots[due > 0].tolist():
                self._publish(table.rows[slot])
        for window in self._windows:
            window.slide(slots)

    def flush(self) -> None:
        for pool in chain(*self.pools):
            pool.flush()

    def release(self, row: Row) -> None:
        if self._limits.prefix_cache:
            self._publish(row)
        pages = [row.pages, *(window.held.pop(row.slot) for window in self._windows)]
        if self._table.pending_width[row.slot]:
            self._draining.append(_Draining(self._newest_step, row.group, pages))
        else:
            self._release(row.group, pages)

    def retire(self, step: int) -> None:
        while self._draining and self._draining[0].until_step <= step:
            ended = self._draining.popleft()
            self._release(ended.group, ended.pages)

    def audit(self) -> None:
        for group, pools in enumerate(self.pools):
            rows = [row for row in self._table.rows.values() if row.group == group]
            holdings = [[row.pages, *(w.held[row.slot] for w in self._windows)] for row in rows]
            holdings += [ended.pages for ended in self._draining if ended.group == group]
            for cache, pool in enumerate(pools):
                pool.audit()
                held = Counter(chain(*(pages[cache] for pages in holdings)))
                assert held == pool.held(), "the holders of a page are miscounted"
            for row in rows:
                full = self._table.computed[row.slot] // self._limits.page_size
                unwritten = row.pages[max(full, self._table.published[row.slot]) :]
                shared = [page for page in unwritten if pools[0].holders[page] > 1]
                assert not shared, "a page to be written is shared"

    def snapshot(self) -> MemorySnapshot:
        draining = [
            DrainingSnapshot(until_step=ended.until_step, dp_group=ended.group, pages=ended.pages)
            for ended in self._draining
        ]
        return MemorySnapshot(
            pools=[pool.snapshot() for pool in self.full],
            grants=self._grants.snapshot(),
            windows=[window.snapshot() for window in self._windows],
            draining=draining,
            newest_step=self._newest_step,
        )

    def restore(self, saved: MemorySnapshot) -> None:
        for pool, saved_pool in zip(self.full, saved.pools, strict=True):
            pool.restore(saved_pool)
        self._grants.restore(saved.grants)
        for window, saved_window in zip(self._windows, saved.windows, strict=True):
            window.restore(saved_window)
        self._draining += (_Draining(d.until_step, d.dp_group, d.pages) for d in saved.draining)
        self._newest_step = saved.newest_step

    def _publish(self, row: Row) -> None:
        """Offers the prefix cache the pages that the row has computed in full."""
        table, size, hashes = self._table, self._limits.page_size, row.request.hashes
        start, end = int(table.published[row.slot]), int(table.computed[row.slot]) // size
        if end <= start:
            return
        table.published[row.slot] = end
        hashes.extend(table.tokens[row.slot, : end * size])
        publish = self.full[row.group].publish
        for page, page_hash in zip(row.pages[start:end], hashes.hashes[start:end], strict=True):
            publish(page, page_hash)
        for window in self._windows:
            for index in range(start, end):
                window.publish(row.slot, index, hashes.hashes[index])

    def _release(self, group: int, pages: list[list[int]]) -> None:
        for pool, own in zip(self.pools[group], pages, strict=True):
            pool.release(own)
