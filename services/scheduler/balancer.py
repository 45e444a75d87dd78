"""Gathering the experts' loads, and deciding when and where to move them. It does no I/O.

Every replica has the same placement, chosen from the loads of them all.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from outrider.balancing import placing
from outrider.protocol.base import Int64
from outrider.protocol.experts import CountExperts, ExpertLoad, ExpertReport, Place
from outrider.protocol.settings import Balancing, Placement
from outrider.protocol.topology import Topology

WORTH_MOVING = 0.97  # The most that the busiest set may keep of its load.


@dataclass(frozen=True, slots=True)
class Answer:
    origin: int  # The rank of the tokenizer that asked.
    report: ExpertReport


@dataclass(frozen=True, slots=True)
class _Census:
    askers: list[tuple[int, int]]  # Origins and tickets. With none, it is for rebalancing.
    loads: list[ExpertLoad] = field(default_factory=list)


class Balancer:
    def __init__(self, start: Placement, rules: Balancing, topology: Topology) -> None:
        self.placement = np.array(start.slots, np.int32)
        self._rules = rules
        self._topology = topology
        self._censuses: dict[int, _Census] = {}
        self._tickets = self._steps = 0
        self._counted = np.zeros((len(start.layers), start.experts), np.int64)  # And acted on.
        self._due: deque[tuple[int, Int64]] = deque()
        self._outgoing: list[CountExperts | Place | Answer] = []

    def take(self) -> list[CountExperts | Place | Answer]:
        outgoing, self._outgoing = self._outgoing, []
        return outgoing

    def restore(self) -> None:
        """Ranks that have outlived an epoch may have moved their experts."""
        self._outgoing += (Place(n, slots.copy()) for n, slots in enumerate(self.placement))

    def stepped(self) -> None:
        """One layer moves after a step, which keeps each pause short."""
        if self._due:
            self._rebalance(*self._due.popleft())
        elif self._rules.enabled and not self._censuses:
            self._steps += 1
            if self._steps >= self._rules.interval_steps:
                self._steps = 0
                self._count([])

    def query(self, origin: int, ticket: int) -> None:
        self._count([(origin, ticket)])

    def counted(self, load: ExpertLoad) -> None:
        (census := self._censuses[load.ticket]).loads.append(load)
        if len(census.loads) < self._topology.dp_groups:
            return
        del self._censuses[load.ticket]
        by_expert = np.sum([each.by_expert for each in census.loads], 0)
        by_set = np.sum([each.by_set for each in census.loads], 0)
        for origin, ticket in census.askers:
            report = ExpertReport(ExpertLoad(ticket, by_expert, by_set), self.placement.flatten())
            self._outgoing.append(Answer(origin, report))
        if not census.askers:
            totals = by_expert.reshape(self._counted.shape)
            self._due += enumerate(totals - self._counted)
            self._counted = totals

    def _count(self, askers: list[tuple[int, int]]) -> None:
        self._tickets += 1
        self._censuses[self._tickets] = _Census(askers)
        self._outgoing.append(CountExperts(self._tickets))

    def _rebalance(self, layer: int, loads: Int64) -> None:
        old, sets = self.placement[layer], self._topology.ep_size
        new = placing.balanced(loads, len(old), sets, self._rules)
        before, after = (placing.set_loads(loads, each, sets).max() for each in (old, new))
        if after < WORTH_MOVING * before:
            self.placement[layer] = new = placing.keeping_slots(old, new, sets)
            self._outgoing.append(Place(layer, new))
