"""The scheduler process: the sockets and the clock around the core."""

import time
from typing import NoReturn

import zmq

from outrider.launch.contract import ServiceContext
from outrider.protocol.codec import Message, ProtocolError
from outrider.protocol.control import Hello, Process, Ready, Role, Status
from outrider.protocol.requests import Abort, Flush, Query, Stop, Submit
from outrider.protocol.sockets import Server
from outrider.protocol.steps import Result
from outrider.scheduler.core import Core
from outrider.scheduler.limits import Limits
from outrider.scheduler.statistics import Statistics

PEERS = frozenset({Role.TOKENIZER, Role.WORKER, Role.DETOKENIZER})


def run(context: ServiceContext) -> None:
    server = Server(zmq.Context(), context.addresses.scheduler, PEERS, context.settings.agreed())
    ready = _gather_peers(server)
    server.send(Role.TOKENIZER, 0, ready)
    # The wall clock keeps epochs unique across restarts, which share no other state.
    core = Core(Limits.of(context.settings, ready.capacity), epoch=time.time_ns() // 1000)
    context.started()
    Scheduler(context, server, core).serve()


def _gather_peers(server: Server) -> Ready:
    reports: list[Ready] = []
    while not reports or {peer.role for peer in server.peers} != PEERS:
        server.socket.poll()
        reports += [message for _, message in server.pending() if isinstance(message, Ready)]
    return reports[0]


class Scheduler:
    def __init__(self, context: ServiceContext, server: Server, core: Core) -> None:
        self._process = context.process
        self._audit = context.settings.check_invariants
        self._server = server
        self._core = core
        self._statistics = Statistics(context.settings.decode_log_interval)
        self._queries: list[tuple[Process, Query]] = []
        self._step_started = time.monotonic()

    def serve(self) -> NoReturn:
        core, server = self._core, self._server
        while True:
            server.socket.poll()
            for peer, message in server.pending():
                self._handle(peer, message)
            if not core.flights:
                self._step_started = time.monotonic()
            while plan := core.plan():
                server.send(Role.WORKER, 0, plan)
            for tokens in core.outbox.take():
                server.send(Role.DETOKENIZER, 0, tokens)
            if trim := core.trim():
                server.send(Role.WORKER, 0, trim)
            if self._audit:
                core.memory.audit()
            self._answer_queries()

    def _handle(self, peer: Process, message: Message) -> None:
        core = self._core
        match message:
            case Result():
                if plan := core.retire(message):
                    started, self._step_started = self._step_started, time.monotonic()
                    self._statistics.count(core, plan, message, self._step_started - started)
            case Submit():
                core.submit(message)
            case Stop(key):
                core.stop(key)
            case Abort(key):
                core.abort(key)
            case Flush():
                core.memory.flush()
            case Query():
                self._queries.append((peer, message))
            case Hello():
                pass
            case _:
                raise ProtocolError(f"the {peer.role} sent the scheduler {type(message).__name__}")

    def _answer_queries(self) -> None:
        core = self._core
        # After the last request a step may still hold its pages; an answer then would show a leak.
        if core.flights and not core.table.rows:
            return
        for peer, query in self._queries:
            status = Status(
                ticket=query.ticket,
                epoch=core.epoch,
                processes=(self._process, *self._server.peers),
                kv=tuple(pool.counts() for pool in core.memory.pools),
                running=len(core.table.rows),
                waiting=len(core.waiting),
                preemptions=core.preemptions,
                step_age_s=time.monotonic() - self._step_started if core.flights else 0.0,
                tokens_per_s=self._statistics.tokens_per_s,
                accept_length=self._statistics.ever.length,
            )
            self._server.send(peer.role, peer.rank, status)
        self._queries.clear()
