"""One DP group's queue: who is admitted, prefilled and preempted.

A request waits, is admitted to a slot with pages for all its known tokens, is prefilled in chunks,
and decodes until it ends. When a decoding row needs a page and there is none, the youngest row is
preempted: it returns to the front of the queue with its output so far, to be admitted again.
"""

from collections import OrderedDict
from itertools import islice
from typing import NamedTuple

from outrider.protocol.outputs import Admitted, Preempted
from outrider.protocol.steps import Admit, Chunk
from outrider.scheduler.limits import Limits
from outrider.scheduler.memory import Memory
from outrider.scheduler.outbox import Outbox
from outrider.scheduler.requests import Request, Row, RowTable

# A request waits for another's prefill if they have at least this many of its tokens in common.
WORTH_WAITING_TOKENS = 16
# Admission leaves each running row room to grow by this much, so that it does not cause preemption.
HEADROOM_TOKENS = 16
# Waiting requests considered in one step, which bounds the cost of a long queue.
LOOKAHEAD = 256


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
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.rows: dict[int, Row] = {}  # Oldest first.
        self.prefilling: dict[int, Row] = {}  # Those whose known tokens are not all computed.
        self.released: list[int] = []  # Since its latest plan, as the wire numbers them.
        self.preemptions = 0
        self._limits = limits
        self._table = table
        self._memory = memory
        self._outbox = outbox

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

    def plan_prefills(self, may_admit: bool) -> Prefills:
        if not self.prefilling and not self.waiting:
            return NO_PREFILLS
        chunks: list[Chunk] = []
        for row in self.prefilling.values():
            self._plan_chunk(row, chunks)
        admits = self._admit(chunks) if may_admit else []
        return Prefills(tuple(admits), tuple(chunks))

    def vacate(self, slot: int) -> Row:
        self._memory.release(self.rows.pop(slot))
        self.prefilling.pop(slot, None)
        self.released.append(slot - self.first_slot)
        return self._table.remove(slot)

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
        return self._limits.chunk_tokens - sum(chunk.width for chunk in chunks)

    def _admit(self, chunks: list[Chunk]) -> list[Admit]:
        """In order of arrival, except that one waiting for a shared prefix lets others pass."""
        admits: list[Admit] = []
        pool, limits = self.pools[0], self._limits
        if len(self.rows) == limits.max_running:
            return admits
        for request in list(islice(self.waiting.values(), LOOKAHEAD)):
            rows = len(self.rows) + 1
            room = rows <= limits.max_running and self._memory.has_windows_for(self.index, rows)
            if not room or not self._budget(chunks):
                break
            hashes = request.reusable_hashes(limits)
            cached = self._memory.match(self.index, hashes)
            if self._is_coming(hashes, len(cached)):
                continue
            needed = limits.pages_for(len(request.tokens)) - len(cached) + pool.idle_among(cached)
            if needed + limits.pages_for(HEADROOM_TOKENS) * len(self.rows) > pool.available:
                break
            admits.append(self._seat(request, cached))
            self._plan_chunk(self.rows[self.first_slot + admits[-1].slot], chunks)
        return admits

    def _is_coming(self, hashes: list[bytes], cached: int) -> bool:
        """Whether a running row is about to compute the pages that follow the cached ones."""
        for row in self.prefilling.values():
            worthwhile = self._limits.pages_for(row.request.cached_tokens + WORTH_WAITING_TOKENS)
            page = max(cached, worthwhile - 1)
            shared = row.request.hashes.hashes[page : page + 1]
            unpublished = self._table.published[row.slot] <= page
            if shared and shared == hashes[page : page + 1] and unpublished:
                return True
        return False

    def _seat(self, request: Request, cached: list[int]) -> Admit:
        submit, limits = self.waiting.pop(request.submit.key).submit, self._limits
        hit, prompt = len(cached) * limits.page_size, len(submit.prompt)
        computed = max(0, hit - limits.speculation.rewind)
        row = self._table.add(request, self.index, computed)
        self.rows[row.slot] = self.prefilling[row.slot] = row
        self._memory.share(row, cached)
        self._memory.grow(row, limits.pages_for(len(request.tokens)) - len(cached))
        if not request.preemptions:
            request.cached_tokens = min(hit, prompt)
        counts = request.cached_tokens, request.preemptions
        self._outbox.notify(submit, Admitted(submit.key, self.number, *counts))
        stay = row.slot - self.first_slot, int(self._table.admission[row.slot])
        return Admit(*stay, request.tokens, prompt, hit, computed, submit.sampling, submit.trace)

    def _preempt(self, slot: int) -> None:
        tokens = self._table.tokens[slot, : self._table.length[slot]].copy()
        request = self.vacate(slot).request
        request.tokens = tokens
        request.preemptions += 1
        self.preemptions += 1
        submit = request.submit
        self.waiting[submit.key] = request
        self.waiting.move_to_end(submit.key, last=False)
        self._outbox.notify(submit, Preempted(submit.key, submit.rid, submit.trace))
