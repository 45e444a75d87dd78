"""The scheduler's core: events go in, plans come out. It does no I/O and reads no clock."""

from collections.abc import Callable
from typing import assert_never

import numpy as np

from outrider.protocol.handover import Awaiting, Landed, Recall, Shipped
from outrider.protocol.outputs import Aborted, Closed, Failed, Opened
from outrider.protocol.requests import Abort, Flush, Pause, Stop, Submit
from outrider.protocol.steering import Prepared
from outrider.protocol.steps import Plan, Result, Trim
from outrider.scheduler.events import Arrival, Event, Probe
from outrider.scheduler.groups import Group
from outrider.scheduler.limits import Limits
from outrider.scheduler.outbox import Outbox
from outrider.scheduler.pages import PageHashes
from outrider.scheduler.replica import Replica
from outrider.scheduler.requests import Request
from outrider.scheduler.steps import Step

# In choosing a group, each request that it already has outweighs so many cached prompt tokens.
REQUEST_TOKENS = 256
# However much it has cached, a group is passed over with more requests than this over the idlest's.
# Otherwise one long system prompt would keep every request in the group that first computed it.
SLACK_REQUESTS, SLACK_SHARE = 2, 0.25


class Core:
    def __init__(self, limits: Limits, epoch: int) -> None:
        self.limits = limits
        self.epoch = epoch
        self.outbox = Outbox(first_ticket=epoch)
        self.paused = False
        self.replicas = [Replica(n, limits, epoch, self.outbox) for n in range(limits.replicas)]
        self.groups = [group for replica in self.replicas for group in replica.groups]

    @property
    def is_idle(self) -> bool:
        busy = (r.flights or r.wants_probe or r.table.rows for r in self.replicas)
        return not any(busy) and not any(group.waiting for group in self.groups)

    def apply(self, event: Event) -> None:
        match event:
            case Arrival(submit, hashes):
                self._enqueue(submit, hashes)
            case Stop(key):
                self.stop(key)
            case Abort(key):
                self.abort(key)
            case Prepared():
                self.prepared(event)
            case Awaiting() | Landed() | Shipped() | Recall():
                self.hand_over(event)
            case Flush():
                self.flush()
            case Pause(paused):
                self.paused = paused
            case Probe(replica):
                self.replicas[replica].wants_probe = True
            case _:
                assert_never(event)

    def submit(self, submit: Submit) -> None:
        self.apply(Arrival.of(submit, self.limits))

    def _enqueue(self, submit: Submit, hashes: PageHashes) -> None:
        key = submit.key
        running = any(key in replica.table.slot_of for replica in self.replicas)
        assert not running and not any(key in g.waiting.requests for g in self.groups), (
            "a key was reused"
        )
        opened = Opened(
            key, submit.rid, submit.origin, submit.rules, submit.delivered, submit.trace
        )
        self.outbox.notify(submit, opened)
        if objections := self.limits.objections(submit):
            failed = Failed(f"cannot run the request: {objections[0]}", 500)
            self.outbox.notify(submit, Closed(key, failed))
            return
        tokens = np.concatenate([submit.prompt, submit.delivered.token_ids])
        request = Request(submit, tokens, hashes, submit.score_from, submit.handover)
        (group := self._route(request)).enqueue(request)
        if submit.suspect:
            self.replicas[group.number // self.limits.groups].trials.suspects[key] = group

    def stop(self, key: int) -> list[Request]:
        """Ends a request and returns it; or nothing, if it had ended already, which is harmless."""
        for replica in self.replicas:
            if key in replica.table.slot_of:
                return [replica.vacate(replica.table.slot_of[key]).request]
        return [group.dequeue(key) for group in self.groups if key in group.waiting.requests]

    def abort(self, key: int) -> None:
        for request in self.stop(key):
            self.outbox.notify(request.submit, Closed(key, Aborted()))

    def keys_where(self, condition: Callable[[Submit], bool]) -> list[int]:
        submits = (request.submit for group in self.groups for request in group.requests)
        return [submit.key for submit in submits if condition(submit)]

    def hand_over(self, event: Awaiting | Landed | Shipped | Recall) -> None:
        """One for a transfer that has ended is late, and dropped."""
        for group in self.groups:
            if event.key in group.receptions.open:
                if isinstance(event, Recall):
                    group.recall(event.key)
                else:
                    group.receptions.note(event)

    def prepared(self, prepared: Prepared) -> None:
        failed = Failed(f"the grammar or schema does not compile: {prepared.problem}", 400)
        for key in self.groups[prepared.dp_group].grammars.note(prepared):
            for request in self.stop(key):
                self.outbox.notify(request.submit, Closed(key, failed))

    def flush(self) -> None:
        for replica in self.replicas:
            replica.memory.flush()

    def plan(self) -> dict[int, Plan]:
        """By DP group: the next step of each replica that can start one."""
        going = () if self.paused else self.replicas
        return {group: plan for each in going for group, plan in each.plan().items()}

    def trim(self) -> dict[int, Trim]:
        return {group: trim for each in self.replicas for group, trim in each.trim().items()}

    def retire(self, result: Result) -> Step | None:
        """Returns the step that this completes, if any. A result of an old epoch is dropped."""
        if result.epoch != self.epoch:
            return None
        return self.replicas[result.dp_group // self.limits.groups].retire(result)

    def audit(self) -> None:
        for replica in self.replicas:
            replica.memory.audit()

    def _route(self, request: Request) -> Group:
        """One with a free slot, then by load and cached prefix, then with the most unused pages."""
        allowed = [self.groups[number] for number in request.submit.dp_groups]
        if len(allowed) == 1:
            return allowed[0]
        hashes = request.reusable_hashes(self.limits)
        loads = {group: len(group.rows) + len(group.waiting) for group in allowed}
        most = (1 + SLACK_SHARE) * min(loads.values()) + SLACK_REQUESTS
        roomy = [g for g, load in loads.items() if load <= most and load < self.limits.max_running]

        def cost(group: Group) -> tuple[int, int]:
            work = REQUEST_TOKENS * loads[group] - group.cached_tokens(hashes)
            return work, -group.pools[0].unused

        return min(roomy or allowed, key=cost)
