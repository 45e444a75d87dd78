"""One simulation. Every choice comes from the seed, so a failure repeats."""

from collections import Counter, deque
from dataclasses import replace
from random import Random
from typing import TypeVar

from msgspec.structs import replace as replace_fields

from outrider.protocol.codec import Message, decode, encode
from outrider.protocol.control import WindowCache, window_pages
from outrider.protocol.drafters import Speculation
from outrider.protocol.handover import Expect
from outrider.protocol.outputs import Admitted, Closed, PromptScored, Tokens
from outrider.protocol.shipments import Shipment
from outrider.protocol.steps import Plan, Result
from outrider.scheduler.core import Core
from outrider.scheduler.grammars import IDLE_KEPT
from outrider.scheduler.groups import Group
from outrider.scheduler.limits import Limits
from outrider.scheduler.simulator.afar import Afar
from outrider.scheduler.simulator.clients import Client, random_client
from outrider.scheduler.simulator.worker import FakeWorker, Page

REQUESTS = 30
MAX_TICKS = 50_000

M = TypeVar("M", bound=Message)


def simulate(seed: int) -> Counter[str]:
    """Raises on a broken invariant or a wrong answer; otherwise counts what was exercised."""
    try:
        return _Simulation(Random(seed)).run()
    except Exception as error:
        error.add_note(f"simulator seed {seed}")
        raise


def _random_limits(random: Random) -> Limits:
    page_size = random.choice([1, 1, 2, 3, 16, 64])
    limits = Limits(
        pages=max(1, random.choice([24, 70, 130, 130, 250, 2000]) // page_size),
        page_size=page_size,
        context_length=random.choice([40, 128, 128]),
        vocab_size=random.choice([8, 50]),
        max_running=random.choice([1, 3, 8, 32]),
        chunk_tokens=random.choice([1, 7, 32, 512]),
        depth=random.choice([1, 2, 2]),
        prefix_cache=random.random() < 0.8,
        recorded_sizes=random.choice([(), (1, 2, 4), (8,)]),
        trim_tokens=random.choice([1, 20]),
        speculation=_random_speculation(random),
        groups=random.choice([1, 1, 2, 3]),
        replicas=random.choice([1, 1, 1, 2]),
        group_ranks=random.choice([1, 2]),
    )
    windows = []
    for window in random.sample([1, 2, 5, 17, 70], random.choice([0, 0, 1, 1, 2])):
        rows = limits.max_running * random.choice([1, 1, 4])
        pages = window_pages(
            window + limits.speculation.window_margin, page_size, rows, limits.chunk_tokens
        )
        windows.append(WindowCache(pages, 1, window))
    return replace(limits, windows=tuple(windows))


def _random_speculation(random: Random) -> Speculation:
    most = random.choice([0, 0, 1, 3, 7])
    rewind = random.choice([0, 1, most]) if most else 0
    return Speculation((1,) * most, rewind, adaptive=most > 0 and random.random() < 0.5)


def _awaits(group: Group) -> bool:
    waiting = group.waiting.requests.values()
    return bool(group.receptions.open) or not all(
        group.grammars.is_ready(r.submit) for r in waiting
    )


def _over_the_wire(message: M) -> M:
    copy = decode(encode(message))
    assert isinstance(copy, type(message))
    return copy


class _Simulation:
    def __init__(self, random: Random) -> None:
        self._random = random
        limits = _random_limits(random)
        self._core = Core(limits, epoch=1)
        groups = range(len(self._core.groups))
        self._workers = [FakeWorker(limits, random.getrandbits(32), group) for group in groups]
        self._clients: list[Client] = []
        self._in_flight: list[deque[tuple[Result, set[Page]]]] = [deque() for _ in groups]
        self._seen: Counter[str] = Counter()
        self._hands_over = random.random() < 0.5
        self._afar = Afar(random, self._core, self._workers, self._clients, self._seen)

    def run(self) -> Counter[str]:
        core, random = self._core, self._random
        events = [
            self._arrive,
            self._retire,
            self._abort,
            self._stop,
            self._flush,
            self._afar.advance,
        ]
        weights = [
            random.choice([0.1, 1, 20]),
            len(core.groups),
            random.choice([0, 0.03]),
            0.01,
            0.005,
            random.choice([0.5, 5]),
        ]
        for _ in range(MAX_TICKS):
            for event in random.choices(events, weights, k=random.randint(1, 3)):
                event()
            while plans := core.plan():
                self._afar.deliver(self._check_unused)
                for group, plan in plans.items():
                    self._start(group, _over_the_wire(plan))
                self._check_together(plans)
            self._afar.deliver(self._check_unused)
            for tokens in core.outbox.take(0):
                self._deliver(_over_the_wire(tokens))
            for group, trim in core.trim().items():
                self._workers[group].trim(_over_the_wire(trim))
                self._seen["trims"] += bool(len(trim.pages[0]))
            core.audit()
            for replica in core.replicas:
                busy = any(group.waiting or group.rows for group in replica.groups)
                awaits = any(map(_awaits, replica.groups)) and self._afar.errands
                assert replica.flights or awaits or not busy, "a replica is stuck"
            if len(self._clients) == REQUESTS:
                weights[0] = 0
                if not any(self._in_flight) and not self._afar.errands:
                    return self._finish()
        raise AssertionError("the requests never finished")

    def _finish(self) -> Counter[str]:
        for client in self._clients:
            client.check()
            if isinstance(shipment := client.submit.handover, Shipment) and client.ran_through:
                due = {(g, p) for g, some in shipment.ranges(0, shipment.end) for p in some}
                sent = set().union(*(worker.shipped[shipment.key] for worker in self._workers))
                assert sent == due, "a shipment is not whole"
                self._seen["shipments"] += 1
        assert not any(worker.expected for worker in self._workers), "a worker waits for ever"
        assert all(len(w.grammars) <= IDLE_KEPT for w in self._workers), "a grammar has leaked"
        for kv in (pool.counts() for group in self._core.groups for pool in group.pools):
            assert kv.free_pages + kv.cached_pages == kv.total_pages, "a page has leaked"
        self._seen["preemptions"] = sum(group.preemptions for group in self._core.groups)
        return self._seen

    def _check_together(self, plans: dict[int, Plan]) -> None:
        """A replica's groups must enter the same collectives, with the sizes that they state."""
        limits = self._core.limits
        for group, plan in plans.items():
            header, first = plan.header, group - group % limits.groups
            rows = header.padded_rows - len(plan.chunks)
            prompt = sum(chunk.width for chunk in plan.chunks)
            widths = limits.speculation.widths[: header.draft_k]
            tokens = [prompt + rows * (header.verify_k + 1), *(rows * width for width in widths)]
            assert [p.group_tokens[group - first] for p in header.passes] == tokens
            for other in (plans[first + index].header for index in range(limits.groups)):
                padded = header.padded_rows if header.replay else other.padded_rows
                assert other == replace_fields(header, padded_rows=padded), "headers differ"
            self._seen["idle groups"] += not plan.chunks and not len(plan.decodes)
            self._seen["groups that only prefill"] += not rows and header.draft_k > 0

    def _check_unused(self, dp_group: int, expect: Expect) -> None:
        pages = {(group, page) for group, own in enumerate(expect.pages) for page in own.tolist()}
        in_use = any(pages & touched for _, touched in self._in_flight[dp_group])
        assert not in_use, "a transfer writes to a page that a plan in flight touches"
        self._seen["transfers past a window"] += any(s > expect.starts[0] for s in expect.starts)
        self._seen["transfers after a hit"] += expect.starts[0] > 0

    def _start(self, dp_group: int, plan: Plan) -> None:
        in_flight = self._in_flight[dp_group]
        shared = {a.slot: self._core.limits.pages_for(a.cached) for a in plan.admit}
        for group, new in enumerate(plan.pages):
            for slot, index, page in zip(new.slots, new.indices, new.pages, strict=True):
                if index >= shared.get(slot, 0):
                    in_use = any((group, page) in touched for _, touched in in_flight)
                    assert not in_use, "a page is reused while a plan in flight touches it"
        self._seen["mixed steps"] += bool(plan.chunks and len(plan.decodes))
        self._seen["overlapped steps"] += bool(in_flight)
        self._seen["padded steps"] += plan.header.padded_rows > len(plan.chunks) + len(plan.decodes)
        self._seen["changed lengths"] += 0 < plan.header.verify_k != plan.header.draft_k
        self._seen["rewound hits"] += sum(admit.computed < admit.cached for admit in plan.admit)
        in_flight.append(self._workers[dp_group].run(plan))

    def _deliver(self, tokens: Tokens) -> None:
        for key in [*(notice.key for notice in tokens.notices), *tokens.keys.tolist()]:
            assert self._clients[key].submit.detokenizer == tokens.detokenizer, "tokens go astray"
        for notice in tokens.notices:
            client = self._clients[notice.key]
            assert not client.closed, "a request is heard of after it closed"
            if isinstance(notice, PromptScored):
                client.received_scores += notice.scores.logprobs.tolist()
            elif isinstance(notice, Admitted):
                assert notice.dp_group in client.submit.dp_groups, "a request is in a wrong group"
                self._seen["prefix hits"] += notice.cached_tokens > 0
                windows = self._core.limits.windows
                self._seen["hits past a window"] += any(
                    notice.cached_tokens > w.window for w in windows
                )
            elif isinstance(notice, Closed):
                client.closed = True
                self._seen[type(notice.state).__name__] += 1
        for drafted, accepted in zip(tokens.drafted, tokens.accepted, strict=True):
            if drafted:
                share = "none" if not accepted else "all" if accepted == drafted else "some"
                self._seen[f"{share} accepted"] += 1
        keys = tokens.keys.repeat(tokens.counts)
        for key, token in zip(keys.tolist(), tokens.scores.token_ids.tolist(), strict=True):
            assert not self._clients[key].closed, "a request gets a token after it closed"
            self._clients[key].received.append(token)

    def _arrive(self) -> None:
        if (key := len(self._clients)) < REQUESTS:
            client = random_client(
                self._random, key, self._core.limits, self._clients, self._hands_over
            )
            self._clients.append(client)
            self._core.submit(_over_the_wire(client.submit))

    def _retire(self) -> None:
        if busy := [results for results in self._in_flight if results]:
            self._core.retire(_over_the_wire(self._random.choice(busy).popleft()[0]))

    def _abort(self) -> None:
        for client in self._victims():
            self._core.abort(client.submit.key)

    def _stop(self) -> None:
        for client in self._victims():
            self._core.stop(client.submit.key)

    def _victims(self) -> list[Client]:
        """One client at any stage, finished included; none before the first has arrived."""
        chosen = self._random.sample(self._clients, min(1, len(self._clients)))
        for client in chosen:
            client.cut_short = True
        return chosen

    def _flush(self) -> None:
        self._core.flush()
