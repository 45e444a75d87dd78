"""The pages of one cache group, and the prefix cache over them.

A page is free, held by requests, or idle: held by nobody, but still findable by the hash of the
tokens up to its end. Idle pages are evicted least recently used first, except that minor ones go
first while they are the majority.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import pairwise

import numpy as np

from outrider.protocol.base import Int32
from outrider.protocol.control import PageCounts
from outrider.protocol.steps import Pages


class PageHashes:
    """A hash for each full page of a growing sequence. Each covers every token before it too."""

    def __init__(self, salt: str, page_size: int) -> None:
        self._root = blake2b(salt.encode(), digest_size=16, person=b"salt").digest()
        self._page_size = page_size
        self.hashes: list[bytes] = []

    def extend(self, tokens: Int32) -> None:
        """`tokens` is the sequence from its start."""
        size, known = self._page_size, len(self.hashes)
        last = self.hashes[-1] if known else self._root
        data, step = tokens[known * size : len(tokens) // size * size].tobytes(), 4 * size
        for start in range(0, len(data), step):
            last = blake2b(last + data[start : start + step], digest_size=16).digest()
            self.hashes.append(last)


class Grants:
    """Page table entries that the next plans will carry."""

    def __init__(self, groups: int, group_slots: int) -> None:
        self._group_slots = group_slots
        self._groups = np.arange(groups + 1)
        self._entries: list[int] = []  # A slot, an index and a page for each.
        self._none = Pages(*np.zeros((3, 0), np.int32))

    def add(self, slot: int, first_index: int, pages: list[int]) -> None:
        for index, page in enumerate(pages, first_index):
            self._entries += slot, index, page

    def take(self) -> list[Pages]:
        """For each DP group."""
        if not self._entries:
            return [self._none] * (len(self._groups) - 1)
        entries, self._entries = np.array(self._entries, np.int32).reshape(-1, 3), []
        groups, entries[:, 0] = np.divmod(entries[:, 0], self._group_slots)
        order = groups.argsort(kind="stable")
        slots, indices, pages = entries[order].T
        cuts = pairwise(groups[order].searchsorted(self._groups).tolist())
        return [
            Pages(slots[a:b], indices[a:b], pages[a:b]) if a < b else self._none for a, b in cuts
        ]


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.holders: dict[int, int] = {}
        self._touched = 0  # Pages above this have never been used, so they take no memory.
        self._free: list[int] = []
        self._trimmed = 0  # This many at the start of `_free` take no memory either.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._minor: OrderedDict[int, None] = OrderedDict()  # Among the idle.
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.total - len(self.holders)

    @property
    def unused(self) -> int:
        return self.total - self._touched + len(self._free)

    def counts(self) -> PageCounts:
        return PageCounts(self.total, self.unused, len(self._idle))

    def allocate(self, count: int) -> list[int]:
        assert count <= self.available
        pages = [self._take() for _ in range(count)]
        self.holders.update(dict.fromkeys(pages, 1))
        return pages

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest prefix."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._by_hash:
                break
            pages.append(self._by_hash[page_hash])
        return pages

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._by_hash

    def idle_among(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._minor.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def publish(self, page: int, page_hash: bytes) -> None:
        """Makes a held, fully computed page findable, unless an equal one is held too."""
        if (equal := self._by_hash.get(page_hash, page)) in self._idle:  # It may be evicted next.
            self._free.append(self._evict(equal))
        if self._by_hash.setdefault(page_hash, page) == page:
            self._hash_of[page] = page_hash

    def release(self, pages: Sequence[int], minor: bool = False) -> None:
        # Last page first: a prefix then outlives its continuations, which are useless without it.
        for page in reversed(pages):
            if holders := self.holders.pop(page) - 1:
                self.holders[page] = holders
            elif page in self._hash_of:
                self._idle[page] = None
                if minor:
                    self._minor[page] = None
            else:
                self._free.append(page)

    def flush(self) -> None:
        self._free += sorted(self._idle, reverse=True)
        self._idle.clear()
        self._minor.clear()
        self._by_hash.clear()
        self._hash_of.clear()

    def take_untrimmed(self, least: int) -> list[int]:
        """Free pages that still take memory, if there are enough to be worth giving it back."""
        if len(self._free) - self._trimmed < least:
            return []
        pages, self._trimmed = sorted(self._free[self._trimmed :]), len(self._free)
        self._free.sort(reverse=True)  # Low pages first again, which keeps the used ones together.
        return pages

    def audit(self) -> None:
        places = [*self._free, *self._idle, *self.holders]
        assert sorted(places) == list(range(1, self._touched + 1)), "a page is lost or listed twice"
        assert {page: h for h, page in self._by_hash.items()} == self._hash_of
        assert self._minor.keys() <= self._idle.keys()
        assert self._idle.keys() <= self._hash_of.keys(), "an idle page cannot be found"
        assert self._hash_of.keys().isdisjoint(self._free), "a free page can still be found"

    def _take(self) -> int:
        if self._free:
            self._trimmed = min(self._trimmed, len(self._free) - 1)
            return self._free.pop()
        if self._touched < self.total:
            self._touched += 1
            return self._touched
        return self._evict(
            next(iter(self._minor if 2 * len(self._minor) > len(self._idle) else self._idle))
        )

    def _evict(self, page: int) -> int:
        self._minor.pop(page, None)
        del self._idle[page], self._by_hash[self._hash_of.pop(page)]
        return page
