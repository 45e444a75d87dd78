"""The tokenizer's end of the pipeline: jobs go to the scheduler, and text comes back."""

import asyncio
import itertools
import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import zmq

from outrider.launch.contract import ServiceContext
from outrider.protocol.codec import Message, ProtocolError
from outrider.protocol.control import Capacity, Detokenizers, Ready
from outrider.protocol.experts import ExpertLoad, ExpertReport, QueryExperts
from outrider.protocol.handover import Dropped, Reserved, Transferred
from outrider.protocol.outputs import Delta, Failed, Running, Text
from outrider.protocol.profiles import Profiled
from outrider.protocol.requests import Abort, AbortNamed, Delivered, Submit
from outrider.protocol.shipments import Handover, Shipment
from outrider.protocol.status import Query, Recent, Status
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.generation import Choice, Generation
from outrider.tokenizer.handover.prefills import open_prefills
from outrider.tokenizer.jobs import Job
from outrider.tokenizer.links import DetokenizerLinks, Link, Questions, detokenizer_at
from outrider.tokenizer.observing.tallies import Tallies
from outrider.tokenizer.observing.visits import Visit
from outrider.tokenizer.roster import OVER_SHARE, Roster, queue_full
from outrider.tokenizer.sharing import Share

DROPS_KEPT = 256


class Engine:
    def __init__(self, context: ServiceContext, agreed: dict[str, str], tallies: Tallies) -> None:
        """`agreed` is what a detokenizer must have in common with this tokenizer."""
        loop, sockets = asyncio.get_running_loop(), zmq.Context()
        self.capacity: asyncio.Future[Capacity] = loop.create_future()
        self.broken: asyncio.Future[None] = loop.create_future()  # Only ever gets an exception.
        self.dropped: deque[Dropped] = deque(maxlen=DROPS_KEPT)  # For decode instances' probes.
        self._left: dict[int, Choice] = {}  # Their clients have gone; their stages are yet to come.
        self._settings = settings = context.settings
        running = settings.max_running_requests * settings.topology.dp_groups
        self._roster = Roster(running + settings.max_queued_requests)
        self.live = self._roster.live
        self._rank = context.process.rank
        self._tallies = tallies
        # Random high bits keep keys apart between tokenizers, and between runs of one.
        self._keys = itertools.count(secrets.randbits(30) << 32)
        endpoint, client = context.scheduler[0], context.connect(sockets)

        def lost() -> None:
            if endpoint.is_tcp:  # Otherwise the launcher knows better why.
                self._break(ProtocolError(client.loss))

        self.send = Link(client, self._receive, lost, self._break).send
        self.questions = Questions(self.send)
        self.prefills = open_prefills(context, self.capacity, self.send, tallies)
        connect = detokenizer_at(sockets, endpoint.key, context.process, agreed)
        self.detokenizers = DetokenizerLinks(connect, self._receive, self._orphan, self._break)

    @contextmanager
    def generate(
        self,
        jobs: Sequence[Job],
        share: Share,
        visit: Visit,
        shipments: Sequence[Shipment] = (),
    ) -> Iterator[Generation]:
        """Whatever ends the block, a lost client included, frees the jobs that still run."""
        self._make_room(jobs, share.user)
        generation, timers = visit.generation, []
        if math.isfinite(share.timeout_s):
            left_s = generation.arrived + share.timeout_s - time.monotonic()
            late = Failed(
                f"the request did not finish within its timeout, {share.timeout_s:g} s", 408
            )
            loop = asyncio.get_running_loop()
            timers.append(loop.call_later(left_s, self._end, generation.choices, late))
        try:
            for index, job in enumerate(jobs):
                handover = shipments[index] if shipments else self.prefills.handover
                submit = self._submit_for(job, share, handover, visit)
                choice = Choice(index, job, submit, generation)
                generation.choices.append(choice)
                self._roster.add(choice)
                self.send(choice.submit)
            yield generation
        finally:
            for timer in timers:
                timer.cancel()
            for choice in generation.choices:
                if (key := choice.submit.key) in self.live:
                    self._left[key] = self._roster.remove(key)
                    self.send(Abort(key))

    async def abort(self, rid_prefix: str) -> None:
        """Returns once they have ended. Their clients still get what was generated."""
        keys = {key for key, choice in self.live.items() if choice.job.rid.startswith(rid_prefix)}
        self.send(AbortNamed(rid_prefix))
        await self.status()
        await self.wait_for(lambda: keys.isdisjoint(self.live), self._settings.health_check_timeout)

    async def wait_for(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    def fail_all(self, reason: str) -> None:
        for choice in [*self.live.values(), *self._left.values()]:
            self._fail(choice, Failed(reason, 500))

    async def status(self) -> Status:
        """This tokenizer's counts go first, so it has them all."""
        for tally in self._tallies.take():
            self.send(tally)
        status: Status = (await self.questions.ask(Query, self._settings.health_check_timeout))[0]
        return status

    async def expert_report(self) -> ExpertReport:
        patience_s = self._settings.health_check_timeout
        report: ExpertReport = (await self.questions.ask(QueryExperts, patience_s))[0]
        return report

    def check_linked(self) -> None:
        if not self.detokenizers.links:
            raise ApiError(503, "no detokenizer is running, or none can be reached")

    def _make_room(self, jobs: Sequence[Job], user: str) -> None:
        displaced = self._roster.displaced_by(jobs, user)
        if len(self._left) > self._roster.limit:
            raise queue_full()
        self.check_linked()
        self._end(displaced, Failed(f"{OVER_SHARE}; try again", 429))

    def _submit_for(self, job: Job, share: Share, handover: Handover, visit: Visit) -> Submit:
        return Submit(
            key=next(self._keys),
            rid=job.rid,
            origin=self._rank,
            detokenizer=min(self.detokenizers.links, key=self._roster.loads.__getitem__),
            prompt=job.prompt.tokens,
            score_from=job.prompt.score_from,
            sampling=job.sampling,
            steering=job.steering,
            user=share.user,
            priority=share.priority,
            rules=job.rules,
            delivered=Delivered.nothing(),
            dp_groups=share.dp_groups,
            cache_salt=share.cache_salt,
            handover=handover,
            trace=visit.trace.context,
        )

    def _receive(self, message: Message) -> None:
        match message:
            case Text(deltas):
                now = time.monotonic()
                for delta in deltas:
                    self._deliver(delta, now)
            case (
                Status(ticket=ticket)
                | Recent(ticket=ticket)
                | Profiled(ticket=ticket)
                | ExpertReport(load=ExpertLoad(ticket=ticket))
            ):
                self.questions.answer(ticket, message)
            case Reserved(shipment):
                if choice := self.live.get(shipment.key):  # If not, its `Abort` is on the way.
                    self.prefills.reserved(choice.submit, shipment)
            case Transferred():
                self.prefills.transferred(message)
            case Dropped():
                self.dropped.append(message)
            case Detokenizers(addresses):
                self.detokenizers.follow(dict(addresses))
            case Ready(capacity):
                self.capacity.set_result(capacity)
            case _:
                raise ProtocolError(f"the tokenizer was sent {type(message).__name__}")

    def _deliver(self, delta: Delta, now: float) -> None:
        if choice := self.live.get(delta.key):
            self._tallies.delivered(choice, len(delta.token_ids), now)
            choice.add(delta, now)
            if not choice.running:
                self._roster.remove(delta.key).settle(delta.stages)
        elif delta.key in self._left and not isinstance(delta.state, Running):
            self._left.pop(delta.key).settle(delta.stages)

    def _orphan(self, detokenizer: int) -> None:
        held = [*self.live.values(), *self._left.values()]
        orphans = [choice for choice in held if choice.submit.detokenizer == detokenizer]
        self._end(orphans, Failed("the request's detokenizer has gone", 500))

    def _end(self, choices: Sequence[Choice], failed: Failed) -> None:
        for choice in choices:
            if (key := choice.submit.key) in self.live or key in self._left:
                self._fail(choice, failed)
                self.send(Abort(key))

    def _fail(self, choice: Choice, failed: Failed) -> None:
        delta = Delta(choice.submit.key, "", (), (), (), (), (), choice.usage, failed, ())
        self._deliver(delta, time.monotonic())

    def _break(self, error: Exception) -> None:
        if not self.broken.done():
            self.broken.set_exception(error)
