"""One DP group's queue: who is admitted, prefilled and preempted.

A request waits, is admitted to a slot with pages for all its known tokens, is prefilled in chunks,
and decodes until it ends. When a decoding row needs a page and there is none, the youngest row is
preempted: it returns to the front of the queue with its output so far, to be admitted again.
On a decode instance, a row first waits for its KV, and prefills only what is left.
"""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from outrider.protocol.outputs import Admitted, Preempted
from outrider.protocol.shipments import Fetch, Local, Shipment
from outrider.protocol.steps import Admit, Chunk
from outrider.scheduler.grammars import Grammars
from outrider.scheduler.limits import Limits
from outrider.scheduler.memory import Memory
from outrider.scheduler.outbox import Outbox
from outrider.scheduler.queues import Queue
from outrider.scheduler.receptions import Receptions
from outrider.scheduler.requests import Request, Row, RowTable

# A request waits for another's prefill if they have at least this many of its tokens in common.
WORTH_WAITING_TOKENS = 16
# Admission leaves each running row room to grow by this much, so that it does not cause preemption.
HEADROOM_TOKENS = 16


class Prefills(NamedTuple):
    admits: tuple[Admit, ...]
    chunks: tuple[Chunk, ...]


NO_PREFILLS = Prefills((), ())


class Group:
    def __init__(
        self, number: int, limits: Limits, table: RowTable, memory: Memory, outbox: Outbox
    ) -> None:
        self.number = number  # Among all replicas' groups.
        self.index = number % limits.groups
        self.first_slot = self.index * limits.group_slots
        self.pools = memory.pools[self.index]
        self.waiting = Queue()
        self.grammars = Grammars(number, limits.group_ranks, outbox)
        self.rows: dict[int, Row] = {}  # Oldest first.
        self.prefilling: dict[int, Row] = {}  # Those whose known tokens are not all computed.
        self.receptions = Receptions(number, limits.group_ranks, outbox)
        self.released: list[int] = []  # Since its latest plan, as the wire numbers them.
        self.preemptions = 0
        self._limits = limits
        self._chunk_tokens = limits.chunk_tokens
        self._table = table
        self._memory = memory
        self._outbox = outbox

    @property
    def requests(self) -> list[Request]:
        return [*(row.request for row in self.rows.values()), *self.waiting.requests.values()]

    def enqueue(self, request: Request) -> None:
        self.grammars.hold(request.submit)
        self.waiting.add(request)

    def dequeue(self, key: int) -> Request:
        self.grammars.release((request := self.waiting.pop(key)).submit)
        return request

    def cached_tokens(self, hashes: list[bytes]) -> int:
        return len(self._memory.match(self.index, hashes)) * self._limits.page_size

    def ration(self, needs: dict[int, int]) -> None:
        """These slots need more pages than there are. The oldest get theirs."""
        pool, rows = self.pools[0], self.rows
        for slot in [slot for slot in rows if slot in needs]:
            while slot in rows and needs[slot] > pool.available:
                if self._memory.is_draining(self.index):  # Pages are on their way: sit this out.
                    break
                self._preempt(next(reversed(rows)))
            if slot in rows and needs[slot] <= pool.available:
                self._memory.grow(rows[slot], needs[slot])

    def plan_prefills(self, candidates: Iterable[Request], budget: int) -> Prefills:
        """`budget` is the step's room for prompt tokens."""
        if not (self.prefilling or self.waiting or self.receptions.whole):
            return NO_PREFILLS
        chunks: list[Chunk] = []
        self._chunk_tokens = budget
        for row in self.prefilling.values():
            self._plan_chunk(row, chunks)
        admits: list[Admit] = []
        for key, reception in list(self.receptions.whole.items()):
            if self._budget(chunks):
                self.receptions.finish(key)
                admits.append(self._start(reception.row, reception.expect.end, chunks))
        admits += self._admit(candidates, chunks)
        return Prefills(tuple(admits), tuple(chunks))

    def vacate(self, slot: int) -> Row:
        """Its request has ended."""
        self.grammars.release(self.rows[slot].request.submit)
        return self._unseat(slot)

    def _unseat(self, slot: int) -> Row:
        self._memory.release(row := self.rows.pop(slot))
        self.waiting.count_row(row.request, -1)
        self.prefilling.pop(slot, None)
        if (key := row.request.submit.key) in self.receptions.open:
            self.receptions.abandon(key)
        else:
            self.released.append(slot - self.first_slot)
        return self._table.remove(slot)

    def requeue_all(self) -> None:
        for slot in reversed(list(self.rows)):
            self._preempt(slot)

    def recall(self, key: int) -> None:
        """Its KV is not coming, unless it has all come by now."""
        if key not in self.receptions.whole:
            self._requeue(self._table.slot_of[key])

    def _plan_chunk(self, row: Row, chunks: list[Chunk]) -> None:
        table, request = self._table, row.request
        start = int(table.computed[row.slot] + table.pending_width[row.slot])
        end = min(len(request.tokens), start + self._budget(chunks))
        if end <= start:
            return
        # The logits at position p score the token at p + 1.
        score_start = max(start, request.score_from - 1)
        score_width = max(0, min(end, len(request.submit.prompt) - 1) - score_start)
        slot, samples = row.slot - self.first_slot, end == len(request.tokens)
        chunks.append(Chunk(slot, start, end - start, score_start, score_width, samples))

    def _budget(self, chunks: list[Chunk]) -> int:
        return self._chunk_tokens - sum(chunk.width for chunk in chunks)

    def _admit(self, candidates: Iterable[Request], chunks: list[Chunk]) -> list[Admit]:
        """In turn, except that one waiting for its grammar or a shared prefix lets others pass."""
        admits: list[Admit] = []
        pool, limits = self.pools[0], self._limits
        if len(self.rows) == limits.max_running:
            return admits
        for request in candidates:
            rows = len(self.rows) + 1
            room = rows <= limits.max_running and self._memory.has_windows_for(self.index, rows)
            if not room or not self._budget(chunks):
                break
            if not self.grammars.is_ready(request.submit):
                continue
            hashes = request.reusable_hashes(limits)
            cached = self._memory.match(self.index, hashes)
            if self._is_coming(hashes, len(cached)):
                continue
            needed = limits.pages_for(len(request.tokens)) - len(cached) + pool.idle_among(cached)
            if needed + limits.pages_for(HEADROOM_TOKENS) * len(self.rows) > pool.available:
                break
            admits += self._seat(request, cached, chunks)
        return admits

    def _is_coming(self, hashes: list[bytes], cached: int) -> bool:
        """Whether a running row is about to compute the pages that follow the cached ones."""
        receiving = (reception.row for reception in self.receptions.open.values())
        for row in chain(self.prefilling.values(), receiving):
            worthwhile = self._limits.pages_for(row.request.cached_tokens + WORTH_WAITING_TOKENS)
            page = max(cached, worthwhile - 1)
            shared = row.request.hashes.hashes[page : page + 1]
            unpublished = self._table.published[row.slot] <= page
            if shared and shared == hashes[page : page + 1] and unpublished:
                return True
        return False

    def _seat(self, request: Request, cached: list[int], chunks: list[Chunk]) -> list[Admit]:
        submit, size = self.waiting.pop(request.submit.key).submit, self._limits.page_size
        filled = hit = len(cached) * size
        if isinstance(request.handover, Fetch):
            last, request.handover = len(request.tokens) - 1, Local()
            filled = hit if hit and last - hit < size else last
        row = self._table.add(request, self.index, hit)
        self.rows[row.slot] = row
        self.waiting.count_row(request, 1)
        self._memory.seat(row, cached, filled)
        if not request.preemptions:
            request.cached_tokens = min(hit, len(submit.prompt))
        counts = request.cached_tokens, request.preemptions
        self._outbox.notify(submit, Admitted(submit.key, self.number, *counts))
        if filled == hit:
            return [self._start(row, hit, chunks)]
        self.receptions.begin(row, self._memory.unfilled(row, filled))
        return []

    def _start(self, row: Row, filled: int, chunks: list[Chunk]) -> Admit:
        """After so many positions, whose KV its pages hold."""
        request, table = row.request, self._table
        transferred = filled - int(table.computed[row.slot])
        table.computed[row.slot] = computed = max(0, filled - self._limits.speculation.rewind)
        self.prefilling[row.slot] = row
        self._memory.announce(row)
        self._plan_chunk(row, chunks)
        submit, handover = request.submit, request.handover
        return Admit(
            slot=row.slot - self.first_slot,
            admission=int(table.admission[row.slot]),
            tokens=request.tokens,
            prompt_length=len(submit.prompt),
            cached=filled,
            computed=computed,
            transferred=transferred,
            shipments=(handover,) if isinstance(handover, Shipment) else (),
            sampling=submit.sampling,
            steering=submit.steering,
            trace=submit.trace,
        )

    def _preempt(self, slot: int) -> None:
        submit = (request := self._requeue(slot)).submit
        request.preemptions += 1
        self.preemptions += 1
        self._outbox.notify(submit, Preempted(submit.key, submit.rid, submit.trace))

    def _requeue(self, slot: int) -> Request:
        tokens = self._table.tokens[slot, : self._table.length[slot]].copy()
        request = self._unseat(slot).request
        request.tokens = tokens
        self.waiting.put_back(request)
        return request
