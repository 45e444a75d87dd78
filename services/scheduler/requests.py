"""Requests, and the table of those that run. What changes at every step is kept in columns."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from outrider.lazy_memory import reserve
from outrider.protocol.base import Int32, Mask, runs
from outrider.protocol.requests import Submit
from outrider.protocol.shipments import Handover, Shipment
from outrider.scheduler.limits import Limits
from outrider.scheduler.pages import PageHashes
from outrider.scheduler.snapshot import RequestSnapshot, RowSnapshot, RowTableSnapshot


@dataclass(slots=True, eq=False)
class Request:
    submit: Submit
    tokens: Int32  # The prompt and the output, as of its last wait in the queue.
    hashes: PageHashes
    score_from: int  # The first prompt token whose logprob is still owed.
    handover: Handover  # `Fetch` holds for one admission only.
    cached_tokens: int = 0
    preemptions: int = 0

    def reusable_hashes(self, limits: Limits) -> list[bytes]:
        """Of the pages that end before the first position whose logits are needed."""
        if not limits.prefix_cache:
            return []
        self.hashes.extend(self.tokens)
        owes_scores = self.score_from < len(self.submit.prompt)
        needed = (self.score_from if owes_scores else len(self.tokens)) - 1
        if isinstance(self.handover, Shipment):  # A hit has no keys further back than its window.
            reaches = zip(self.handover.starts[1:], limits.windows, strict=True)
            needed = min([needed, *(start + cache.window - 1 for start, cache in reaches)])
        return self.hashes.hashes[: needed // limits.page_size]

    def snapshot(self) -> RequestSnapshot:
        return RequestSnapshot(
            submit=self.submit,
            tokens=self.tokens,
            page_hashes=self.hashes.hashes,
            score_from=self.score_from,
            handover=self.handover,
            cached_tokens=self.cached_tokens,
            preemptions=self.preemptions,
        )

    @staticmethod
    def restore(saved: RequestSnapshot, limits: Limits) -> "Request":
        hashes = PageHashes(saved.submit.cache_salt, limits.page_size)
        hashes.hashes += saved.page_hashes
        return Request(
            submit=saved.submit,
            tokens=saved.tokens,
            hashes=hashes,
            score_from=saved.score_from,
            handover=saved.handover,
            cached_tokens=saved.cached_tokens,
            preemptions=saved.preemptions,
        )


@dataclass(slots=True, eq=False)
class Row:
    """One stay of a request in a slot."""

    request: Request
    slot: int
    group: int  # Within the replica.
    pages: list[int] = field(default_factory=list)


class RowTable:
    """A replica's rows. Columns are indexed by slot, and are meaningful only for slots in `rows`.

    Each group has a run of slots. On the wire they count from the start of that run.
    """

    def __init__(self, limits: Limits) -> None:
        size, max_tokens = limits.groups * limits.group_slots, limits.max_tokens
        self._bounds = np.arange(0, size + 1, limits.group_slots, dtype=np.int32)
        self.rows: dict[int, Row] = {}
        self.slot_of: dict[int, int] = {}
        self._vacant = [list(range(b - 1, a, -1)) for a, b in pairwise(self._bounds.tolist())]
        # Raised whenever the slot is vacated, so that late results match nothing.
        self.admission = np.zeros(size, np.int64)
        self.key = np.zeros(size, np.int64)
        self.detokenizer = np.zeros(size, np.int32)
        self.decoding = np.zeros(size, np.bool_)  # Its known tokens have all been planned.
        self.length = np.zeros(size, np.int32)  # Committed tokens.
        self.limit = np.zeros(size, np.int32)  # The length at which it ends.
        self.computed = np.zeros(size, np.int32)  # Positions whose KV retired plans wrote.
        self.pending_width = np.zeros(size, np.int32)  # Positions that unretired plans may write.
        self.pending_samples = np.zeros(size, np.int32)  # Unretired plans that sample for it.
        self.capacity = np.zeros(size, np.int32)  # Positions that its pages hold.
        self.published = np.zeros(size, np.int32)  # Leading pages offered to the prefix cache.
        self.tokens = _reserved(size, max_tokens + 1)
        self._stop_counts = np.zeros(limits.vocab_size, np.int32)

    def cuts(self, slots: Int32) -> list[tuple[int, int]]:
        """Where each group's part of these ascending slots starts and stops."""
        return list(pairwise(slots.searchsorted(self._bounds).tolist()))

    def add(self, request: Request, group: int, computed: int) -> Row:
        slot, submit = self._vacant[group].pop(), request.submit
        row = self.rows[slot] = Row(request, slot, group)
        self.slot_of[submit.key] = slot
        self.key[slot], self.detokenizer[slot] = submit.key, submit.detokenizer
        self.length[slot] = len(request.tokens)
        self.limit[slot] = len(submit.prompt) + submit.rules.max_new_tokens
        self.computed[slot] = computed
        self.pending_width[slot] = self.pending_samples[slot] = 0
        self.capacity[slot] = self.published[slot] = 0
        self.tokens[slot, : len(request.tokens)] = request.tokens
        self._stop_counts[list(submit.rules.stop_token_ids)] += 1
        return row

    def remove(self, slot: int) -> Row:
        row = self.rows.pop(slot)
        del self.slot_of[row.request.submit.key]
        self.admission[slot] += 1
        self.decoding[slot] = False
        self._stop_counts[list(row.request.submit.rules.stop_token_ids)] -= 1
        self._vacant[row.group].append(slot)
        return row

    def commit(self, slots: Int32, counts: Int32, token_ids: Int32) -> tuple[Int32, Mask]:
        """Appends a run of tokens to each row, up to its end: what each took, and if it ended."""
        (owners, places), lengths = runs(counts), self.length[slots]
        room = self.limit[slots] - lengths
        # Even a request for no tokens samples one, which shows that its prompt has been scored.
        taken = np.minimum(counts, np.maximum(1, room))
        ended: Mask = taken >= room
        for index in np.flatnonzero(self._stop_counts[token_ids]):
            row = owners[index]
            if token_ids[index] in self.rows[int(slots[row])].request.submit.rules.stop_token_ids:
                taken[row], ended[row] = min(taken[row], places[index] + 1), True
        kept = places < taken[owners]
        ends = slots * np.int64(self.tokens.shape[1]) + lengths
        self.tokens.put((ends[owners] + places)[kept], token_ids[kept])
        self.length[slots] = lengths = lengths + taken
        self.computed[slots] = lengths - 1
        return taken, ended

    def snapshot(self) -> RowTableSnapshot:
        rows = [
            RowSnapshot(
                request=row.request.snapshot(),
                slot=slot,
                pages=row.pages,
                tokens=self.tokens[slot, : self.length[slot]],
                decoding=self.decoding.item(slot),
                computed=self.computed.item(slot),
                pending_width=self.pending_width.item(slot),
                pending_samples=self.pending_samples.item(slot),
                published=self.published.item(slot),
            )
            for slot, row in self.rows.items()
        ]
        return RowTableSnapshot(rows=rows, admissions=self.admission, vacant_slots=self._vacant)

    def restore(self, saved: RowTableSnapshot, limits: Limits) -> None:
        for each in saved.rows:
            slot, group = each.slot, each.slot // limits.group_slots
            self._vacant[group] = [slot]
            row = self.add(Request.restore(each.request, limits), group, each.computed)
            row.pages += each.pages
            self.tokens[slot, : len(each.tokens)] = each.tokens
            self.length[slot] = len(each.tokens)
            self.capacity[slot] = len(each.pages) * limits.page_size
            self.decoding[slot] = each.decoding
            self.pending_width[slot] = each.pending_width
            self.pending_samples[slot] = each.pending_samples
            self.published[slot] = each.published
        self.admission[:] = saved.admissions
        self._vacant = [list(slots) for slots in saved.vacant_slots]


def _reserved(rows: int, columns: int) -> Int32:
    return np.frombuffer(reserve(4 * rows * columns), np.int32).reshape(rows, columns)
