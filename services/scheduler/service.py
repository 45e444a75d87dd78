"""The scheduler process: the sockets and the clock around the core."""

import time
from typing import NoReturn, assert_never

import structlog
import zmq

from outrider.launch.contract import ServiceContext
from outrider.protocol.codec import Message, ProtocolError
from outrider.protocol.control import Hello, Process, Ready, Role, Status
from outrider.protocol.experts import CountExperts, ExpertLoad, Place, QueryExperts
from outrider.protocol.requests import Abort, Flush, Query, Stop, Submit
from outrider.protocol.settings import Settings
from outrider.protocol.sockets import Server
from outrider.protocol.steps import Result
from outrider.scheduler.arrivals import Arrivals, check_workers
from outrider.scheduler.balancer import Answer, Balancer
from outrider.scheduler.core import Core
from outrider.scheduler.limits import Limits
from outrider.scheduler.statistics import Statistics

PEERS = frozenset({Role.TOKENIZER, Role.WORKER, Role.DETOKENIZER})

log = structlog.get_logger()


def run(context: ServiceContext) -> None:
    settings = context.settings
    server = Server(zmq.Context(), context.addresses.scheduler, PEERS, settings.agreed())
    capacity = Arrivals(server, settings).wait()
    server.send(Role.TOKENIZER, 0, Ready(capacity))
    # The wall clock keeps epochs unique across restarts, which share no other state.
    core = Core(Limits.of(settings, capacity), epoch=time.time_ns() // 1000)
    context.started()
    Scheduler(context.process, settings, server, core).serve()


class Scheduler:
    def __init__(self, process: Process, settings: Settings, server: Server, core: Core) -> None:
        self._process = process
        self._audit = settings.check_invariants
        self._topology = topology = settings.topology
        self._server = server
        self._core = core
        self._balancer = Balancer(settings.placement, settings.balancing, topology)
        interval = settings.decode_log_interval
        self._statistics = [Statistics(group, core.limits, interval) for group in core.groups]
        self._group_ranks = [topology.group_ranks(group) for group in range(topology.dp_groups)]
        self._queries: list[tuple[Process, Query]] = []
        self._step_started = [time.monotonic()] * topology.replicas

    def serve(self) -> NoReturn:
        while True:
            self._server.wait()
            self.turn()
            check_workers(self._server, self._topology)

    def turn(self) -> None:
        """Takes in what has arrived, and sends all that follows from it."""
        core, server = self._core, self._server
        for peer, message in server.pending():
            self._handle(peer, message)
        for number, replica in enumerate(core.replicas):
            if not replica.flights:
                self._step_started[number] = time.monotonic()
        while plans := core.plan():
            for group, plan in plans.items():
                server.send_to_all(Role.WORKER, self._group_ranks[group], plan)
        for tokens in core.outbox.take():
            server.send(Role.DETOKENIZER, 0, tokens)
        for group, trim in core.trim().items():
            server.send_to_all(Role.WORKER, self._group_ranks[group], trim)
        for order in self._balancer.take():
            self._pass_on(order)
        if self._audit:
            core.audit()
        self._answer_queries()

    def _handle(self, peer: Process, message: Message) -> None:
        core = self._core
        match message:
            case Result():
                self._retire(message)
            case Submit():
                core.submit(message)
            case Stop(key):
                core.stop(key)
            case Abort(key):
                core.abort(key)
            case Flush():
                core.flush()
            case Query():
                self._queries.append((peer, message))
            case QueryExperts(ticket):
                self._balancer.query(peer.rank, ticket)
            case ExpertLoad():
                self._balancer.counted(message)
            case Hello():
                pass
            case _:
                raise ProtocolError(f"the {peer.role} sent the scheduler {type(message).__name__}")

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
        replicas = self._core.replicas
        # After the last request a step may still hold its pages; an answer then would show a leak.
        if any(r.flights for r in replicas) and not any(r.table.rows for r in replicas):
            return
        for peer, query in self._queries:
            starts = (t for t, r in zip(self._step_started, replicas, strict=True) if r.flights)
            status = Status(
                ticket=query.ticket,
                epoch=self._core.epoch,
                processes=(self._process, *self._server.peers),
                step_age_s=max((time.monotonic() - start for start in starts), default=0.0),
                dp_groups=tuple(statistics.status() for statistics in self._statistics),
            )
            self._server.send(peer.role, peer.rank, status)
        self._queries.clear()
