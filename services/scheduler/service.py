"""The scheduler process: the sockets and the clock around the core."""

import time
from collections.abc import Sequence
from typing import NoReturn, assert_never

import structlog

from outrider.launch.contract import ServiceContext
from outrider.launch.pulse import Pulse
from outrider.logs import request_ids
from outrider.protocol.codec import Message, ProtocolError
from outrider.protocol.control import Process, Ready, Role
from outrider.protocol.experts import CountExperts, ExpertLoad, Place, QueryExperts
from outrider.protocol.handover import Awaiting, Landed, Recall, Shipped
from outrider.protocol.outputs import Preempted
from outrider.protocol.profiles import Profiled, StartProfile, StopProfile
from outrider.protocol.requests import Abort, AbortNamed, Flush, Pause, Stop, Submit
from outrider.protocol.settings import Settings
from outrider.protocol.status import BEAT_S, Query, QueryRecent, Recent, Status
from outrider.protocol.steering import Prepared
from outrider.protocol.steps import Result
from outrider.scheduler.arrivals import Arrivals, check_workers
from outrider.scheduler.balancer import Answer, Balancer
from outrider.scheduler.core import Core
from outrider.scheduler.limits import Limits
from outrider.scheduler.peers import Peers
from outrider.scheduler.statistics import Statistics

SETTLING_S = 10

log = structlog.get_logger()


def run(context: ServiceContext) -> None:
    settings, peers = context.settings, Peers(context)
    capacity = Arrivals(peers, settings).wait()
    peers.announce(Ready(capacity))
    # The wall clock keeps epochs unique across restarts, which share no other state.
    core = Core(Limits.of(settings, capacity), epoch=time.time_ns() // 1000)
    context.started()
    Scheduler(settings, peers, core).serve(context.process, context.pulse)


class Scheduler:
    def __init__(self, settings: Settings, peers: Peers, core: Core) -> None:
        self._audit = settings.check_invariants
        self._logs_each = settings.log_level == "debug"
        self._topology = topology = settings.topology
        self._peers = peers
        self._server = peers.server
        self._core = core
        self._balancer = Balancer(settings.placement, settings.balancing, topology)
        interval = settings.decode_log_interval
        self._statistics = [Statistics(group, core.limits, interval) for group in core.groups]
        self._group_ranks = [topology.group_ranks(group) for group in range(topology.dp_groups)]
        self._queries: list[tuple[Process, Query]] = []
        self._started = time.monotonic()
        self._step_started = [self._started] * topology.replicas

    def serve(self, process: Process, pulse: Pulse) -> NoReturn:
        while True:
            for beat in pulse.due():
                self._peers.hear(process, beat)
                for statistics in self._statistics:
                    statistics.beat(time.monotonic() - self._started)
            self._server.wait(BEAT_S)
            self.turn()
            while departed := self._peers.departures():
                check_workers(departed, self._server, self._topology)
                self._release(departed)
                self.turn()

    def turn(self) -> None:
        """Takes in what has arrived, and sends all that follows from it."""
        core, server = self._core, self._server
        for peer, message in self._peers.pending():
            self._handle(peer, message)
        for number, replica in enumerate(core.replicas):
            if not replica.flights:
                self._step_started[number] = time.monotonic()
        now_us = time.time_ns() // 1000  # Before any plan leaves, so that no step starts earlier.
        while plans := core.plan():
            self._send_orders()
            for group, plan in plans.items():
                server.send_to_all(Role.WORKER, self._group_ranks[group], plan)
        self._send_orders()
        for tokens in core.outbox.take(now_us):
            server.send(Role.DETOKENIZER, tokens.detokenizer, tokens)
            for notice in tokens.notices:
                if isinstance(notice, Preempted):
                    log.info("Request preempted", **request_ids(notice.rid, notice.trace))
        for group, trim in core.trim().items():
            server.send_to_all(Role.WORKER, self._group_ranks[group], trim)
        for order in self._balancer.take():
            self._pass_on(order)
        if self._audit:
            core.audit()
        self._answer_queries()

    def _handle(self, peer: Process, message: Message) -> None:
        core, server = self._core, self._server
        match message:
            case Result():
                self._retire(message)
            case Submit():
                if self._logs_each:
                    log.debug("Request queued", **request_ids(message.rid, message.trace))
                # If not, its tokenizer is about to learn that, and ends the request itself.
                if server.has(Role.DETOKENIZER, message.detokenizer):
                    core.submit(message)
            case Stop(key):
                core.stop(key)
            case Abort(key):
                core.abort(key)
            case AbortNamed(prefix):
                core.abort_where(lambda submit: submit.rid.startswith(prefix))
            case Awaiting() | Landed() | Shipped() | Recall():
                core.hand_over(message)
            case Prepared():
                core.prepared(message)
            case Pause(paused):
                core.paused = paused
            case Flush():
                core.flush()
            case Query():
                self._queries.append((peer, message))
            case QueryRecent(ticket):
                server.send(peer.role, peer.rank, Recent(ticket, tuple(self._peers.recent)))
            case QueryExperts(ticket):
                self._balancer.query(peer.rank, ticket)
            case ExpertLoad():
                self._balancer.counted(message)
            case StartProfile() | StopProfile():
                server.send_to_all(Role.WORKER, range(self._topology.ranks), message)
            case Profiled():
                server.send(Role.TOKENIZER, message.origin, message)
            case _:
                raise ProtocolError(f"the {peer.role} sent the scheduler {type(message).__name__}")

    def _send_orders(self) -> None:
        outbox = self._core.outbox
        while outbox.for_workers:
            group, order = outbox.for_workers.popleft()
            self._server.send_to_all(Role.WORKER, self._group_ranks[group], order)
        while outbox.for_tokenizers:
            self._server.send(Role.TOKENIZER, *outbox.for_tokenizers.popleft())

    def _release(self, departed: Sequence[Process]) -> None:
        """Nobody would get these requests' text."""
        gone = {(peer.role, peer.rank) for peer in departed}
        self._core.abort_where(
            lambda s: (
                (Role.TOKENIZER, s.origin) in gone or (Role.DETOKENIZER, s.detokenizer) in gone
            )
        )

    def _retire(self, result: Result) -> None:
        if step := self._core.retire(result):
            replica, now = result.dp_group // self._topology.attn_dp_size, time.monotonic()
            seconds, self._step_started[replica] = now - self._step_started[replica], now
            for group, plan in step.plans.items():
                self._statistics[group].count(plan, step.results[group], seconds)
            self._balancer.stepped()

    def _pass_on(self, order: CountExperts | Place | Answer) -> None:
        match order:
            case CountExperts():
                self._server.send_to_all(Role.WORKER, [r[0] for r in self._group_ranks], order)
            case Place():
                log.info("Moving experts", layer=order.layer)
                self._server.send_to_all(Role.WORKER, range(self._topology.ranks), order)
            case Answer():
                self._server.send(Role.TOKENIZER, order.origin, order.report)
            case _:
                assert_never(order)

    def _answer_queries(self) -> None:
        replicas, now = self._core.replicas, time.monotonic()
        starts = (t for t, r in zip(self._step_started, replicas, strict=True) if r.flights)
        step_age_s = now - min(starts, default=now)
        # After the last request a step may still hold its pages; an answer then would show a leak.
        if 0 < step_age_s < SETTLING_S and not any(replica.table.rows for replica in replicas):
            return
        for peer, query in self._queries:
            status = Status(
                ticket=query.ticket,
                epoch=self._core.epoch,
                paused=self._core.paused,
                processes=self._peers.states(),
                step_age_s=step_age_s,
                dp_groups=tuple(each.status(now - self._started) for each in self._statistics),
                dropped_messages=self._server.dropped,
                counts=self._peers.counts,
            )
            self._server.send(peer.role, peer.rank, status)
        self._queries.clear()
