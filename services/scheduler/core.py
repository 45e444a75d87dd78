"""The scheduler's core: events go in, plans come out. It does no I/O and reads no clock.

A request waits, is admitted to a slot with pages for all its known tokens, is prefilled in chunks,
and decodes until it ends. When a decoding row needs a page and there is none, the youngest row is
preempted: it returns to the front of the queue with its output so far, to be admitted again.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from outrider.protocol.base import Int32, Int64, int32, runs
from outrider.protocol.outputs import Aborted, Admitted, Closed, Failed, Opened, PromptScored
from outrider.protocol.requests import Submit
from outrider.protocol.steps import Admit, Chunk, Header, Pass, Plan, Result, RowError, Trim
from outrider.scheduler.lengths import Lengths, length_policy
from outrider.scheduler.limits import Limits
from outrider.scheduler.memory import Memory
from outrider.scheduler.outbox import Outbox
from outrider.scheduler.pages import PageHashes
from outrider.scheduler.requests import Request, Row, RowTable

# A request waits for another's prefill if they have at least this many of its tokens in common.
WORTH_WAITING_TOKENS = 16
# Admission leaves each running row room to grow by this much, so that it does not cause preemption.
HEADROOM_TOKENS = 16
# Waiting requests considered in one step, which bounds the cost of a long queue.
LOOKAHEAD = 256


@dataclass(frozen=True, slots=True)
class _Flight:
    """A plan that has been sent and not retired: its chunks' rows, then its decode rows."""

    plan: Plan
    slots: Int32
    admissions: Int64
    widths: Int32


class Core:
    def __init__(self, limits: Limits, epoch: int) -> None:
        self.limits = limits
        self.epoch = epoch
        self.table = RowTable(limits.max_running, limits.max_tokens, limits.vocab_size)
        self.memory = Memory(limits, self.table)
        self.outbox = Outbox()
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.flights: deque[_Flight] = deque()
        self.preemptions = 0
        self._prefilling: dict[int, Row] = {}  # Rows whose known tokens are not all computed.
        self._released: list[int] = []
        self._lengths = length_policy(limits.speculation)
        self._drafted = 0  # By the latest plan.
        self._steps = 0
        self._trimmed_at_step = 0

    def submit(self, submit: Submit) -> None:
        key = submit.key
        assert key not in self.waiting and key not in self.table.slot_of, "a key was reused"
        self.outbox.notify(Opened(key, submit.origin, submit.rules, submit.delivered, submit.trace))
        if objections := self.limits.objections(submit):
            self.outbox.notify(Closed(key, Failed(f"cannot run the request: {objections[0]}")))
            return
        tokens = np.concatenate([submit.prompt, submit.delivered.token_ids])
        hashes = PageHashes(submit.cache_salt, self.limits.page_size)
        self.waiting[key] = Request(submit, tokens, hashes, submit.score_from)

    def stop(self, key: int) -> bool:
        """Ends a request. False if it had ended already, which is harmless."""
        if key in self.table.slot_of:
            self._vacate(self.table.slot_of[key])
            return True
        return self.waiting.pop(key, None) is not None

    def abort(self, key: int) -> None:
        if self.stop(key):
            self.outbox.notify(Closed(key, Aborted()))

    def plan(self) -> Plan | None:
        """The next plan, or None if there is nothing to start until another event."""
        if len(self.flights) >= self.limits.depth:
            return None
        decodes, (verify_k, draft_k), short_of_pages = self._plan_decodes()
        chunks: list[Chunk] = []
        for row in self._prefilling.values():
            self._plan_chunk(row, chunks)
        admits = [] if short_of_pages else self._admit(chunks)
        if not chunks and not len(decodes):
            return None

        slots = np.concatenate([int32(chunk.slot for chunk in chunks), decodes])
        widths = np.full(len(slots), verify_k + 1, np.int32)
        widths[: len(chunks)] = [chunk.width for chunk in chunks]
        sizes = self.limits.recorded_sizes
        replay = not chunks and bool(sizes) and len(slots) <= sizes[-1]
        rows = sizes[bisect_left(sizes, len(slots))] if replay else len(slots)
        tokens = int(widths.sum()) + (rows - len(slots)) * (verify_k + 1)
        drafting = (width * (rows - len(chunks)) for width in self.limits.speculation.widths)
        passes = tuple(Pass((count,)) for count in (tokens, *islice(drafting, draft_k)))
        header = Header(self.epoch, self._steps, verify_k, draft_k, rows, replay, passes, {})
        written = widths.copy()
        written[len(chunks) :] += draft_k
        pages = self.memory.take_grants(slots, written)
        plan = Plan(header, int32(self._released), tuple(admits), pages, tuple(chunks), decodes)
        self._launch(_Flight(plan, slots, self.table.admission[slots], widths))
        return plan

    def trim(self) -> Trim | None:
        """Once whenever the work runs out, and again if a flush then frees pages."""
        if self.flights or self.table.rows:
            return None
        least = self.limits.pages_for(self.limits.trim_tokens)
        pages = [pool.take_untrimmed(least) for pool in self.memory.pools]
        worked, self._trimmed_at_step = self._trimmed_at_step < self._steps, self._steps
        return Trim(tuple(map(int32, pages))) if any(pages) or worked else None

    def retire(self, result: Result) -> Plan | None:
        """Returns the plan that this answers, or None for a result of an old epoch."""
        if result.epoch != self.epoch:
            return None
        table, flight = self.table, self.flights.popleft()
        assert result.step == flight.plan.header.step, "results arrive in the order of their plans"
        alive = table.admission[flight.slots] == flight.admissions
        table.pending_width[flight.slots[alive]] -= flight.widths[alive]
        self._lengths.observe(flight.plan, result)
        self._fail(error for error in result.errors if error.slot not in flight.plan.decodes)
        alive = table.admission[flight.slots] == flight.admissions
        for chunk, row_alive in zip(flight.plan.chunks, alive, strict=False):
            if row_alive:
                table.computed[chunk.slot] = chunk.start + chunk.width
                if chunk.samples:
                    del self._prefilling[chunk.slot]
        for scored in result.prompt_scores:
            if table.admission[scored.slot] == scored.admission:
                request = table.rows[scored.slot].request
                request.score_from += len(scored.scores.token_ids)
                self.outbox.notify(PromptScored(request.submit.key, scored.scores))
        ended = self._commit(result)
        self.memory.settle(flight.slots[alive])
        for slot in ended.tolist():
            self._vacate(slot)
        self._fail(result.errors)  # A decode row's good tokens come first, and may have ended it.
        self.memory.retire(result.step)
        return flight.plan

    def _fail(self, errors: Iterable[RowError]) -> None:
        for error in errors:
            if self.table.admission[error.slot] == error.admission:
                key = self._vacate(error.slot).request.submit.key
                self.outbox.notify(Closed(key, Failed(error.message)))

    def _commit(self, result: Result) -> Int32:
        """Takes in the sampled tokens, and returns the slots of the rows that they end."""
        table = self.table
        live = table.admission[result.slots] == result.admissions
        slots: Int32 = result.slots[live]
        if not len(slots):
            return slots
        scores = result.scores
        if len(slots) < len(live):
            scores = scores.select(np.repeat(live, result.counts))
        assert (result.positions[live] == table.length[slots]).all(), "a row's length has drifted"
        table.pending_samples[slots] -= 1
        counts = result.counts[live]
        taken, ends = table.commit(slots, counts, scores.token_ids)
        if (taken < counts).any():
            owners, places = runs(counts)
            scores = scores.select(places < taken[owners])
        accepted = np.minimum(result.accepted[live], taken)
        self.outbox.forward(table.key[slots], taken, result.drafted[live], accepted, scores)
        ended: Int32 = slots[ends]
        return ended

    def _plan_decodes(self) -> tuple[Int32, Lengths, bool]:
        """The slots that decode, given pages for it; how far; and whether any lacked a page."""
        table = self.table
        wanted = table.decoding & (table.length + table.pending_samples < table.limit)
        if not (rows := int(np.count_nonzero(wanted))):
            return int32([]), Lengths(0, 0), False
        lengths = self._lengths.choose(rows, self._drafted, bool(self._prefilling))
        reach = table.computed + table.pending_width + (lengths.verify_k + 1 + lengths.draft_k)
        reach = np.minimum(reach, self.limits.max_tokens)
        growing = np.flatnonzero(wanted & (reach > table.capacity)).tolist()
        needs = {slot: self.memory.shortfall(table.rows[slot], reach[slot]) for slot in growing}
        short = sum(needs.values()) > self.memory.pool.available
        for slot in [slot for slot in table.rows if slot in needs] if short else growing:
            while slot in table.rows and needs[slot] > self.memory.pool.available:
                if self.memory.draining:  # Pages are on their way: sit this step out instead.
                    break
                self._preempt(next(reversed(table.rows)))
            if slot in table.rows and needs[slot] <= self.memory.pool.available:
                self.memory.grow(table.rows[slot], int(reach[slot]))
        ready = np.flatnonzero(wanted & table.decoding & (reach <= table.capacity))
        return ready.astype(np.int32), lengths if len(ready) else Lengths(0, 0), bool(short)

    def _plan_chunk(self, row: Row, chunks: list[Chunk]) -> None:
        table, request = self.table, row.request
        start = int(table.computed[row.slot] + table.pending_width[row.slot])
        end = min(len(request.tokens), start + self._budget(chunks))
        if end <= start:
            return
        # The logits at position p score the token at p + 1.
        score_start = max(start, request.score_from - 1)
        score_width = max(0, min(end, len(request.submit.prompt) - 1) - score_start)
        samples = end == len(request.tokens)
        chunks.append(Chunk(row.slot, start, end - start, score_start, score_width, samples))

    def _budget(self, chunks: list[Chunk]) -> int:
        return self.limits.chunk_tokens - sum(chunk.width for chunk in chunks)

    def _admit(self, chunks: list[Chunk]) -> list[Admit]:
        """In order of arrival, except that one waiting for a shared prefix lets others pass."""
        admits: list[Admit] = []
        if not self.table.has_room:
            return admits
        pool, limits = self.memory.pool, self.limits
        for request in list(islice(self.waiting.values(), LOOKAHEAD)):
            room = self.table.has_room and self.memory.has_windows_for_a_row
            if not room or not self._budget(chunks):
                break
            hashes = self.memory.reusable_hashes(request)
            cached = self.memory.match(hashes)
            if self._is_coming(hashes, len(cached)):
                continue
            needed = limits.pages_for(len(request.tokens)) - len(cached) + pool.idle_among(cached)
            headroom = limits.pages_for(HEADROOM_TOKENS) * len(self.table.rows)
            if needed + headroom > pool.available:
                break
            admits.append(self._seat(request, cached))
            self._plan_chunk(self._prefilling[admits[-1].slot], chunks)
        return admits

    def _is_coming(self, hashes: list[bytes], cached: int) -> bool:
        """Whether a running row is about to compute the pages that follow the cached ones."""
        for row in self._prefilling.values():
            worthwhile = self.limits.pages_for(row.request.cached_tokens + WORTH_WAITING_TOKENS)
            page = max(cached, worthwhile - 1)
            shared = row.request.hashes.hashes[page : page + 1]
            if (
                shared
                and shared == hashes[page : page + 1]
                and self.table.published[row.slot] <= page
            ):
                return True
        return False

    def _seat(self, request: Request, cached: list[int]) -> Admit:
        submit = self.waiting.pop(request.submit.key).submit
        hit, prompt = len(cached) * self.limits.page_size, len(submit.prompt)
        computed = max(0, hit - self.limits.speculation.rewind)
        row = self.table.add(request, computed)
        self._prefilling[row.slot] = row
        self.memory.share(row, cached)
        self.memory.grow(row, len(request.tokens))
        if not request.preemptions:
            request.cached_tokens = min(hit, prompt)
        self.outbox.notify(Admitted(submit.key, 0, request.cached_tokens, request.preemptions))
        admission = int(self.table.admission[row.slot])
        return Admit(
            row.slot,
            admission,
            request.tokens,
            prompt,
            hit,
            computed,
            submit.sampling,
            submit.trace,
        )

    def _launch(self, flight: _Flight) -> None:
        table, plan = self.table, flight.plan
        table.pending_width[flight.slots] += flight.widths
        table.pending_samples[plan.decodes] += 1
        for chunk in plan.chunks:
            table.decoding[chunk.slot] = table.pending_samples[chunk.slot] = chunk.samples
        reach = np.minimum(table.computed + table.pending_width, self.limits.max_tokens)
        assert (reach <= table.capacity)[flight.slots].all(), "a row would write past its pages"
        assert np.bincount(flight.slots).max() == 1, "a row is in the plan twice"
        self.flights.append(flight)
        self._drafted = plan.header.draft_k
        self._released = []
        self._steps += 1

    def _preempt(self, slot: int) -> None:
        tokens = self.table.tokens[slot, : self.table.length[slot]].copy()
        request = self._vacate(slot).request
        request.tokens = tokens
        request.preemptions += 1
        self.preemptions += 1
        self.waiting[request.submit.key] = request
        self.waiting.move_to_end(request.submit.key, last=False)

    def _vacate(self, slot: int) -> Row:
        self.memory.release(self.table.rows[slot], newest_step=self._steps - 1)
        self._prefilling.pop(slot, None)
        self._released.append(slot)
        return self.table.remove(slot)
