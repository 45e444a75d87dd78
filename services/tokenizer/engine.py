"""The tokenizer's end of the pipeline: jobs go to the scheduler, and text comes back."""

import asyncio
import itertools
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import structlog
import zmq
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from outrider.launch.contract import ServiceContext
from outrider.protocol.base import TraceContext
from outrider.protocol.codec import Message, ProtocolError
from outrider.protocol.control import Capacity, Ready, Status
from outrider.protocol.experts import ExpertLoad, ExpertReport, QueryExperts
from outrider.protocol.outputs import Delta, Failed, Text
from outrider.protocol.requests import Abort, Delivered, Flush, Query, Submit
from outrider.protocol.sockets import Client
from outrider.tokenizer.errors import ApiError, invalid
from outrider.tokenizer.generation import Choice, Generation
from outrider.tokenizer.jobs import Job
from outrider.tokenizer.routing import RoutingFields, allowed_groups

SILENCE_LIMIT_S = 20.0

log = structlog.get_logger()


class Engine:
    def __init__(self, context: ServiceContext) -> None:
        settings, addresses = context.settings, context.addresses
        loop, sockets = asyncio.get_running_loop(), zmq.Context()
        self.capacity: asyncio.Future[Capacity] = loop.create_future()
        self.broken: asyncio.Future[None] = loop.create_future()  # Only ever gets an exception.
        self.live: dict[int, Choice] = {}
        self._settings = settings
        self._rank = context.process.rank
        self._rids: Counter[str] = Counter()
        # Random high bits keep keys apart between tokenizers, and between runs of one.
        self._keys = itertools.count(secrets.randbits(22) << 40)
        self._queries: dict[int, asyncio.Future[Any]] = {}
        # The way back is opened first, so that no text can lack a receiver.
        detokenizer = Client(sockets, addresses.detokenizer, context.process, settings.agreed())
        self._scheduler = Client(
            sockets, addresses.scheduler[0], context.process, settings.agreed()
        )
        for link in (detokenizer, self._scheduler):
            loop.add_reader(link.socket.fileno(), self._drain, link)
            self._drain(link)

    @contextmanager
    def generate(
        self, jobs: Sequence[Job], routing: RoutingFields, headers: Mapping[str, str]
    ) -> Iterator[Generation]:
        """Whatever ends the block, a lost client included, frees the jobs that still run."""
        settings = self._settings
        groups = allowed_groups(routing, headers, settings.topology.dp_groups)
        limit = settings.max_running_requests * settings.topology.dp_groups
        limit += settings.max_queued_requests
        if len(jobs) > limit:
            raise invalid("n", f"this server takes at most {limit} outputs at once")
        if len(self.live) + len(jobs) > limit:
            raise ApiError(503, "the queue is full (--max-queued-requests); try again")
        if taken := [job.rid for job in jobs if job.rid in self._rids]:
            raise invalid("rid", f"{taken[0]!r} is in use by a running request")
        trace = _trace_context(headers)
        generation = Generation()
        try:
            for index, job in enumerate(jobs):
                choice = Choice(index, job, self._submit_for(job, groups, trace), generation)
                generation.choices.append(choice)
                self.live[choice.submit.key] = choice
                self._rids[job.rid] += 1
                self._send(choice.submit)
            yield generation
        finally:
            for choice in generation.choices:
                if choice.submit.key in self.live:
                    self._forget(choice)
                    self._send(Abort(choice.submit.key))

    async def abort(self, rid_prefix: str) -> None:
        """Returns once they have ended. Their clients still get what was generated."""
        keys = {key for key, choice in self.live.items() if choice.job.rid.startswith(rid_prefix)}
        for key in keys:
            self._send(Abort(key))
        await self.wait_for(lambda: keys.isdisjoint(self.live), SILENCE_LIMIT_S)

    async def wait_for(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    def fail_all(self, reason: str) -> None:
        for key, choice in list(self.live.items()):
            self._deliver(Delta(key, "", (), (), (), choice.usage, Failed(reason)))

    def flush_cache(self) -> None:
        self._send(Flush())

    async def status(self) -> Status:
        status: Status = await self._ask(Query)
        return status

    async def expert_report(self) -> ExpertReport:
        report: ExpertReport = await self._ask(QueryExperts)
        return report

    async def _ask(self, query: type[Query | QueryExperts]) -> Any:
        ticket = next(self._keys)
        answer = self._queries[ticket] = asyncio.Future[Any]()
        try:
            self._send(query(ticket))
            return await asyncio.wait_for(answer, SILENCE_LIMIT_S)
        except TimeoutError:
            raise ApiError(503, f"the engine has been silent for {SILENCE_LIMIT_S:.0f} s") from None
        finally:
            del self._queries[ticket]

    def _submit_for(self, job: Job, groups: tuple[int, ...], trace: TraceContext) -> Submit:
        return Submit(
            key=next(self._keys),
            origin=self._rank,
            prompt=job.prompt.tokens,
            score_from=job.prompt.score_from,
            sampling=job.sampling,
            rules=job.rules,
            delivered=Delivered.nothing(),
            dp_groups=groups,
            cache_salt=job.cache_salt,
            trace=trace,
        )

    def _send(self, message: Message) -> None:
        self._scheduler.send(message)
        self._drain(self._scheduler)  # Sending can swallow ZeroMQ's edge-triggered wake-up.

    def _drain(self, link: Client) -> None:
        try:
            for message in link.pending():
                self._receive(message)
        except Exception as error:  # The event loop would only log it, and streams would hang.
            if not self.broken.done():
                self.broken.set_exception(error)

    def _receive(self, message: Message) -> None:
        match message:
            case Text(deltas):
                for delta in deltas:
                    self._deliver(delta)
            case Status(ticket=ticket) | ExpertReport(load=ExpertLoad(ticket=ticket)):
                if (answer := self._queries.get(ticket)) and not answer.done():
                    answer.set_result(message)
            case Ready(capacity):
                self.capacity.set_result(capacity)
            case _:
                raise ProtocolError(f"the tokenizer was sent {type(message).__name__}")

    def _deliver(self, delta: Delta) -> None:
        if choice := self.live.get(delta.key):
            choice.add(delta)
            if not choice.running:
                self._forget(choice)

    def _forget(self, choice: Choice) -> None:
        job = choice.job
        del self.live[choice.submit.key]
        self._rids[job.rid] -= 1
        if not self._rids[job.rid]:
            del self._rids[job.rid]
        if self._settings.log_requests:
            log.info(
                "Request ended",
                rid=job.rid,
                state="ClientLeft" if choice.running else type(choice.state).__name__,
                prompt_tokens=len(job.prompt.tokens),
                completion_tokens=choice.usage.completion_tokens,
                seconds=round(time.monotonic() - choice.started, 3),
            )


def _trace_context(headers: Mapping[str, str]) -> TraceContext:
    """The caller's `traceparent` and `tracestate`, if they are well formed."""
    carrier: TraceContext = {}
    if "traceparent" in headers:
        propagator = TraceContextTextMapPropagator()
        propagator.inject(carrier, propagator.extract(headers))
    return carrier
