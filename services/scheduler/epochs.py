"""The scheduler's loop for one epoch: the sockets and the clock around the core."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import assert_never

import structlog

from outrider.launch.contract import ServiceContext
from outrider.logs import request_ids
from outrider.protocol.codec import Message
from outrider.protocol.control import Process, Role
from outrider.protocol.experts import CountExperts, ExpertLoad, Place, QueryExperts
from outrider.protocol.handover import Awaiting, Landed, Recall, Shipped
from outrider.protocol.outputs import Preempted
from outrider.protocol.profiles import Profiled, StartProfile, StopProfile
from outrider.protocol.recovery import Cause, Dump, Dumped, Ending, Faulted, Parting
from outrider.protocol.requests import Abort, AbortNamed, Flush, Pause, Stop, Submit
from outrider.protocol.status import BEAT_S, DROPPED, Query, QueryRecent, Recent, Status
from outrider.protocol.steering import Prepared
from outrider.protocol.steps import Result
from outrider.scheduler.arrivals import Drained, has_gone
from outrider.scheduler.balancer import Answer, Balancer
from outrider.scheduler.events import Arrival, Probe
from outrider.scheduler.peers import Departure, Peers
from outrider.scheduler.recording.dumps import ASKED, Dumps, Written
from outrider.scheduler.recording.recorder import Recorder
from outrider.scheduler.replica import Replica
from outrider.scheduler.statistics import Statistics
from outrider.scheduler.steps import Step

SETTLING_S = 10
FRESH_S = 1.0  # A step that ended so lately is proof enough that the ranks work.
WRITING_POLL_S = 0.01
STUCK_SHARE = 0.9  # Of --watchdog-timeout, which a launcher counts from a beat and not a plan.

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Fault:
    cause: Cause
    ending: Ending
    steps: Sequence[Step]  # Those that its replica had in flight.
    relapse: bool  # They held a suspect that had been cleared.


class Epoch:
    def __init__(
        self, context: ServiceContext, peers: Peers, recorder: Recorder, dumps: Dumps
    ) -> None:
        settings, core = context.settings, recorder.core
        self._context = context
        self._audit = settings.check_invariants
        self._logs_each = settings.log_level == "debug"
        self._topology = topology = settings.topology
        self._peers, self._server = peers, peers.server
        self._recorder, self._core = recorder, core
        self._dumps = dumps
        self._balancer = Balancer(settings.placement, settings.balancing, topology)
        if settings.balancing.enabled and peers.has_served:
            self._balancer.restore()
        interval = settings.decode_log_interval
        self._statistics = [Statistics(group, core.limits, interval) for group in core.groups]
        self._group_ranks = [topology.group_ranks(group) for group in range(topology.dp_groups)]
        self._queries: list[tuple[Process, Query]] = []
        self._writing: list[tuple[Process, int, Future[Written]]] = []  # With its ticket.
        self._faults: list[Fault] = []
        self._started = time.monotonic()
        self._step_started = [self._started] * topology.replicas
        self._step_ended = [0.0] * topology.replicas

    def serve(self) -> Fault:
        context = self._context
        self.turn()
        while not self._faults:
            if context.draining.is_set() and self._core.is_idle:
                raise Drained
            for beat in context.pulse.due():
                self._peers.hear(context.process, beat)
                for statistics in self._statistics:
                    statistics.beat(time.monotonic() - self._started)
            self._server.wait(WRITING_POLL_S if self._writing else BEAT_S)
            self.turn()
        return self._faults[0]

    def probe(self) -> None:
        for number, ended in enumerate(self._step_ended):
            if time.monotonic() - ended > FRESH_S and not self._core.paused:
                self._recorder.apply(Probe(number))

    def turn(self) -> None:
        """Takes in what has arrived, and sends all that follows from it."""
        core, server = self._core, self._server
        for peer, message in self._peers.pending():
            self._handle(peer, message)
        for order in self._balancer.take():
            self._pass_on(order)
        for number, replica in enumerate(core.replicas):
            if not replica.flights:
                self._step_started[number] = time.monotonic()
        now_us = time.time_ns() // 1000  # Before any plan leaves, so that no step starts earlier.
        while not self._faults and (plans := self._recorder.plan()):
            self._send_orders()
            for group, plan in plans.items():
                server.send_to_all(Role.WORKER, self._group_ranks[group], plan)
        self._send_orders()
        for tokens in core.outbox.take(now_us):
            server.send(Role.DETOKENIZER, tokens.detokenizer, tokens)
            for notice in tokens.notices:
                if isinstance(notice, Preempted):
                    log.info("Request preempted", **request_ids(notice.rid, notice.trace))
        for group, trim in self._recorder.trim().items():
            server.send_to_all(Role.WORKER, self._group_ranks[group], trim)
        if self._audit:
            core.audit()
        self._recorder.settle()
        if self._queries and not self._faults:
            self._answer_queries()
        for entry in [entry for entry in self._writing if entry[2].done()]:
            self._writing.remove(entry)
            peer, ticket, written = entry
            server.send(peer.role, peer.rank, Dumped(ticket, *written.result()))

    def _handle(self, peer: Process, message: Message | Departure) -> None:
        recorder, server = self._recorder, self._server
        match message:
            case Result():
                self._retire(message)
            case Submit():
                if self._logs_each:
                    log.debug("Request queued", **request_ids(message.rid, message.trace))
                # If not, its tokenizer is about to learn that, and submits the request again.
                if server.has(Role.DETOKENIZER, message.detokenizer):
                    recorder.apply(Arrival.of(message, self._core.limits))
            case Stop() | Abort() | Prepared() | Pause() | Flush():
                recorder.apply(message)
            case Awaiting() | Landed() | Shipped() | Recall():
                recorder.apply(message)
            case AbortNamed(prefix):
                self._abort_where(lambda submit: submit.rid.startswith(prefix))
            case Query(probe=probe):
                self._queries.append((peer, message))
                if probe:
                    self.probe()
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
            case Dump(ticket):
                self._writing.append((peer, ticket, self._dumps.write(recorder, ASKED)))
            case Departure() if peer.role is Role.WORKER:
                self._fault(peer, "death", has_gone(peer, self._topology))
            case Departure():  # Nobody would get these requests' text.
                field = "origin" if peer.role is Role.TOKENIZER else "detokenizer"
                self._abort_where(lambda submit: getattr(submit, field) == peer.rank)
            case Faulted(reason, out_of_memory):
                reason = f"a step failed on {self._topology.named(peer.rank)}: {reason}"
                self._fault(peer, "memory" if out_of_memory else "exception", reason)
            case Parting():
                self._fault(peer, "stop", f"{self._topology.named(peer.rank)} was stopped")
            case _:
                server.drop(f"the {peer.role} sent the scheduler {type(message).__name__}")

    def _fault(self, worker: Process, cause: Cause, reason: str) -> None:
        own = self._core.replicas[worker.rank // self._topology.tp_size]
        replica = next(self._stuck(), own) if cause == "death" else own
        blame, table = replica.blame(), replica.table
        cleared = (key for key in blame.present if key not in replica.trials.suspects)
        relapse = any(table.rows[table.slot_of[key]].request.submit.suspect for key in cleared)
        self._faults.append(Fault(cause, Ending(reason, blame), list(replica.flights), relapse))

    def _stuck(self) -> Iterator[Replica]:
        """For one of these a launcher kills all its workers, and any may be the first to go."""
        limit_s = STUCK_SHARE * self._context.settings.watchdog_timeout
        for replica, started in zip(self._core.replicas, self._step_started, strict=True):
            if replica.flights and time.monotonic() - started > limit_s:
                yield replica

    def _abort_where(self, condition: Callable[[Submit], bool]) -> None:
        for key in self._core.keys_where(condition):
            self._recorder.apply(Abort(key))

    def _send_orders(self) -> None:
        outbox = self._core.outbox
        while outbox.for_workers:
            group, order = outbox.for_workers.popleft()
            self._server.send_to_all(Role.WORKER, self._group_ranks[group], order)
        while outbox.for_tokenizers:
            self._server.send(Role.TOKENIZER, *outbox.for_tokenizers.popleft())

    def _retire(self, result: Result) -> None:
        if step := self._recorder.retire(result):
            replica, now = result.dp_group // self._topology.attn_dp_size, time.monotonic()
            seconds, self._step_started[replica] = now - self._step_started[replica], now
            self._step_ended[replica] = now
            for group, plan in step.plans.items():
                self._statistics[group].count(plan, step.results[group], seconds)
            if len(step.slots):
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
        counts = self._peers.counts
        for peer, query in self._queries:
            status = Status(
                ticket=query.ticket,
                run=self._peers.run,
                epoch=self._core.epoch,
                paused=self._core.paused,
                processes=self._peers.states(),
                step_age_s=step_age_s,
                dp_groups=tuple(each.status(now - self._started) for each in self._statistics),
                dropped_messages=self._server.dropped + int(sum(counts.get(DROPPED, ()))),
                counts=counts,
            )
            self._server.send(peer.role, peer.rank, status)
        self._queries.clear()
