"""Prefill instances and the network, as a decode instance meets them: late, or never."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from random import Random

from outrider.protocol.handover import Awaiting, Expect, Landed, Recall, Reserved, Shipped
from outrider.protocol.shipments import Destination, Shipment
from outrider.scheduler.core import Core
from outrider.scheduler.simulator.clients import Client
from outrider.scheduler.simulator.worker import FakeWorker, scores

Errand = Iterator[None]  # Anything else may happen wherever it yields.


class Afar:
    def __init__(
        self,
        random: Random,
        core: Core,
        workers: Sequence[FakeWorker],
        clients: Sequence[Client],
        seen: Counter[str],
    ) -> None:
        self.errands: list[Errand] = []
        self._random = random
        self._core = core
        self._workers = workers
        self._clients = clients
        self._seen = seen
        self._takers: dict[int, FakeWorker] = {}

    def deliver(self, check_unused: Callable[[int, Expect], None]) -> None:
        """What the core has to say about transfers."""
        outbox = self._core.outbox
        while outbox.for_workers:
            group, order = outbox.for_workers.popleft()
            self._workers[group].obey(order)
            if isinstance(order, Expect):
                check_unused(group, order)
                self._takers[order.key] = self._workers[group]
                ranks = range(self._core.limits.group_ranks)
                self.errands += (
                    self._say(Awaiting(order.key, r, Destination("", 1, False))) for r in ranks
                )
        while outbox.for_tokenizers:
            _, news = outbox.for_tokenizers.popleft()
            if isinstance(news, Reserved):
                self._order(news.shipment)
            else:
                self._seen["transfers" if news.tokens else "abandoned transfers"] += 1

    def advance(self) -> None:
        for errand in self._random.sample(self.errands, min(1, len(self.errands))):
            if next(errand, errand) is errand:
                self.errands.remove(errand)

    def _order(self, shipment: Shipment) -> None:
        client, key = self._clients[shipment.key], shipment.key
        scored = client.submit.prompt[client.submit.score_from :].tolist()
        shipped = Shipped(key, scores(scored, client.expected_scores))
        fate = self._random.choice(["whole"] * 5 + ["unanswered", "lost", "impatient"])
        self.errands.append(self._parcels(shipment, client.prompt_kv, lost=fate == "lost"))
        answers = [shipped] * (fate != "unanswered"), [Recall(key)] * (fate != "whole")
        self.errands.append(self._say(*answers[0], *answers[1]))

    def _say(self, *events: Awaiting | Shipped | Recall) -> Errand:
        for event in events:
            yield from [None] * self._random.choice([0, 0, 6])
            self._core.hand_over(event)

    def _parcels(self, shipment: Shipment, kv: Sequence[int], lost: bool) -> Errand:
        key, taker, done = shipment.key, self._takers[shipment.key], 0
        while done < shipment.end:
            reached = done + self._random.choice([5, 30, 200])
            for group, positions in shipment.ranges(done, reached):
                self._seen["late parcels"] += key not in taker.expected
                taker.land(key, group, positions, kv)
            done = reached
            yield
        if not lost and key in taker.expected:
            del taker.expected[key]
            for _ in range(self._core.limits.group_ranks):
                yield
                self._core.hand_over(Landed(key, 1))
