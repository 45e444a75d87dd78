"""One simulation. Every choice comes from the seed, so a failure repeats."""

from collections import Counter, deque
from dataclasses import replace
from random import Random
from typing import TypeVar

from outrider.protocol.codec import Message, decode, encode
from outrider.protocol.control import WindowCache, window_pages
from outrider.protocol.drafters import Speculation
from outrider.protocol.outputs import Admitted, Closed, PromptScored, Tokens
from outrider.protocol.steps import Plan, Result
from outrider.scheduler.core import Core
from outrider.scheduler.limits import Limits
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


def _over_the_wire(message: M) -> M:
    copy = decode(encode(message))
    assert isinstance(copy, type(message))
    return copy


class _Simulation:
    def __init__(self, random: Random) -> None:
        self._random = random
        limits = _random_limits(random)
        self._core = Core(limits, epoch=1)
        self._worker = FakeWorker(limits, random.getrandbits(32))
        self._clients: list[Client] = []
        self._in_flight: deque[tuple[Result, set[Page]]] = deque()
        self._seen: Counter[str] = Counter()

    def run(self) -> Counter[str]:
        core, random = self._core, self._random
        events = [self._arrive, self._retire, self._abort, self._stop, self._flush]
        weights = [random.choice([0.1, 1, 20]), 1, random.choice([0, 0.03]), 0.01, 0.005]
        for _ in range(MAX_TICKS):
            for event in random.choices(events, weights, k=random.randint(1, 3)):
                event()
            while plan := core.plan():
                self._start(_over_the_wire(plan))
            for tokens in core.outbox.take():
                self._deliver(_over_the_wire(tokens))
            if trim := core.trim():
                self._worker.trim(_over_the_wire(trim))
                self._seen["trims"] += bool(len(trim.pages[0]))
            core.memory.audit()
            assert core.flights or not (core.waiting or core.table.rows), "the core is stuck"
            if len(self._clients) == REQUESTS:
                weights[0] = 0
                if not core.flights:
                    return self._finish()
        raise AssertionError("the requests never finished")

    def _finish(self) -> Counter[str]:
        for client in self._clients:
            client.check()
        for kv in (pool.counts() for pool in self._core.memory.pools):
            assert kv.free_pages + kv.cached_pages == kv.total_pages, "a page has leaked"
        self._seen["preemptions"] = self._core.preemptions
        return self._seen

    def _start(self, plan: Plan) -> None:
        shared = {a.slot: a.cached // self._core.limits.page_size for a in plan.admit}
        for group, new in enumerate(plan.pages):
            for slot, index, page in zip(new.slots, new.indices, new.pages, strict=True):
                if index >= shared.get(slot, 0):
                    in_use = any((group, page) in touched for _, touched in self._in_flight)
                    assert not in_use, "a page is reused while a plan in flight touches it"
        self._seen["mixed steps"] += bool(plan.chunks and len(plan.decodes))
        self._seen["overlapped steps"] += bool(self._in_flight)
        self._seen["padded steps"] += plan.header.padded_rows > len(plan.chunks) + len(plan.decodes)
        self._seen["changed lengths"] += 0 < plan.header.verify_k != plan.header.draft_k
        self._seen["rewound hits"] += sum(admit.computed < admit.cached for admit in plan.admit)
        self._in_flight.append(self._worker.run(plan))

    def _deliver(self, tokens: Tokens) -> None:
        for notice in tokens.notices:
            client = self._clients[notice.key]
            assert not client.closed, "a request is heard of after it closed"
            if isinstance(notice, PromptScored):
                client.received_scores += notice.scores.logprobs.tolist()
            elif isinstance(notice, Admitted):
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
            client = random_client(self._random, key, self._core.limits, self._clients)
            self._clients.append(client)
            self._core.submit(_over_the_wire(client.submit))

    def _retire(self) -> None:
        if self._in_flight:
            self._core.retire(_over_the_wire(self._in_flight.popleft()[0]))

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
        self._core.memory.flush()
