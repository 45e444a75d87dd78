"""Opening an epoch: waiting for every rank, introducing new ones, and finding their capacity."""

import time
from typing import NoReturn

import structlog
from msgspec.structs import replace

from outrider.errors import UserError
from outrider.launch.contract import ServiceContext
from outrider.protocol.control import Arrived, Capacity, Meet, Process, Ready, Refused, Role
from outrider.protocol.recovery import Dismissed, Loaded, Resumed, Stalled
from outrider.protocol.server import Server
from outrider.protocol.status import BEAT_S, RESTARTS
from outrider.protocol.topology import Topology
from outrider.scheduler.peers import Departure, Peers

REMINDER_S = 15
# A worker's launcher knows why it ended, and this gives it time to say so first.
GRACE_S = 1.0

log = structlog.get_logger()


class Interrupted(Exception):
    """A rank has gone while others were joining it."""


class Drained(Exception):
    pass


class Arrivals:
    def __init__(self, peers: Peers, context: ServiceContext) -> None:
        self._peers = peers
        self._server = peers.server
        self._context = context
        self._settings = context.settings
        self._topology = context.settings.topology
        self._variants: dict[int, str] = {}  # By rank, as are the next two.
        self._meetings: dict[int, Meet] = {}
        self._capacities: dict[int, Capacity] = {}
        self._refused: set[Process] = set()  # For their weights.
        self._stalled = False  # Whether a rank has waited for its checkpoint.
        self._fresh: set[int] = set()  # The ranks that are new processes.
        self._reminded = time.monotonic()
        self._deadline = time.monotonic() + context.settings.dist_timeout  # For all to arrive.

    def wait(self) -> Capacity:
        server, topology = self._server, self._topology
        while missing := self._missing(self._variants):
            if time.monotonic() >= self._deadline:
                patience = f"{self._settings.dist_timeout:g} s (--dist-timeout)"
                give_up(server, topology, f"{missing} did not arrive within {patience}")
            self._listen(f"Waiting for {missing} to arrive")  # One that goes may yet start again.
            self._dismiss_survivors()
        self._check_variants()
        if self._stalled:
            self._peers.tell_tokenizers(Stalled("the checkpoint is back, and is being loaded"))
        for first, meet in self._meetings.items():
            server.send_to_all(Role.WORKER, topology.replica_ranks(first // topology.tp_size), meet)
        while missing := self._missing(self._capacities):
            for peer in self._listen(f"Waiting for {missing} to load the model"):
                if self._peers.has_served:
                    raise Interrupted(has_gone(peer, topology))
                time.sleep(GRACE_S)
                give_up(server, topology, has_gone(peer, topology))
        if self._fresh and self._peers.has_served:
            self._peers.count(RESTARTS, Role.WORKER)
        return _least(list(self._capacities.values()))

    def _missing(self, reported: dict[int, str] | dict[int, Capacity]) -> str:
        ranks = [rank for rank in range(self._topology.ranks) if rank not in reported]
        return ", ".join(map(self._topology.named, ranks))

    def _listen(self, reminder: str) -> list[Process]:
        """Gives the workers that have gone."""
        context, gone = self._context, []
        if context.draining.is_set():
            raise Drained
        for beat in context.pulse.due():
            self._peers.hear(context.process, beat)
        if self._topology.ranks > 1 and time.monotonic() - self._reminded > REMINDER_S:
            self._reminded = time.monotonic()
            log.info(reminder)
        self._server.wait(BEAT_S)
        for peer, message in self._peers.pending():
            match message:
                case Meet():
                    self._meetings[peer.rank] = message
                case Arrived(variant):
                    self._variants[peer.rank] = variant
                    self._fresh.add(peer.rank)
                case Stalled(reason):
                    self._note_stall(peer, reason)
                case Loaded(checksum):
                    self._check_weights(peer, checksum)
                case Resumed() | Ready() if peer in self._refused:
                    pass
                case Resumed(capacity):
                    self._variants[peer.rank] = capacity.kernel_variant
                    self._capacities[peer.rank] = capacity
                case Ready(capacity):
                    self._capacities[peer.rank] = capacity
                case Departure() if peer.role is Role.WORKER:
                    self._forget(peer.rank)
                    gone.append(peer)
        return gone

    def _note_stall(self, worker: Process, reason: str) -> None:
        """Tells the tokenizers what a rank waits for. It has no deadline while it does."""
        self._deadline, self._stalled = time.monotonic() + self._settings.dist_timeout, True
        name = self._topology.named(worker.rank)
        self._peers.tell_tokenizers(Stalled(f"{name} waits for its checkpoint: {reason}"))

    def _check_weights(self, worker: Process, checksum: int) -> None:
        """Refuses a rank unless it has what was first loaded in its place, in any replica."""
        topology = self._topology
        if self._peers.checksums.setdefault(worker.rank % topology.tp_size, checksum) == checksum:
            return
        reason = f"{topology.named(worker.rank)} has loaded other weights than were loaded first"
        if not self._peers.has_served:
            give_up(self._server, topology, reason)
        log.error("Refused a worker", reason=reason)
        self._refused.add(worker)
        self._server.send(Role.WORKER, worker.rank, Refused(reason))
        self._peers.tell_tokenizers(Stalled(reason))

    def _dismiss_survivors(self) -> None:
        """A new rank cannot join the collectives of old ones."""
        topology = self._topology
        renewed = {rank // topology.tp_size: rank for rank in self._fresh}
        for rank in self._variants.keys() - self._fresh:
            if (replica := rank // topology.tp_size) in renewed:
                reason = f"{topology.named(renewed[replica])} has restarted, so its peers must"
                self._server.send(Role.WORKER, rank, Dismissed(reason))
                self._forget(rank)

    def _forget(self, rank: int) -> None:
        self._fresh.discard(rank)
        for reported in self._variants, self._capacities, self._meetings:
            reported.pop(rank, None)

    def _check_variants(self) -> None:
        """A group's ranks each sample, and must round alike to get the same tokens."""
        topology, variants = self._topology, self._variants
        span = (
            topology.ranks if self._settings.enable_deterministic_inference else topology.group_size
        )
        for rank, variant in sorted(variants.items()):
            if variant != variants[first := rank - rank % span]:
                advice = "; OUTRIDER_CPU_ISA can choose one" * (self._settings.device == "cpu")
                give_up(
                    self._server,
                    topology,
                    f"kernel_variant differs: {variants[first]} at {topology.named(first)}, "
                    f"{variant} at {topology.named(rank)}{advice}",
                )


def has_gone(worker: Process, topology: Topology) -> str:
    return f"{topology.named(worker.rank)} has gone; the log of its host has the cause"


def give_up(server: Server, topology: Topology, reason: str) -> NoReturn:
    """Workers are told, so that every host shows the reason."""
    server.send_to_all(Role.WORKER, range(topology.ranks), Refused(reason))
    time.sleep(0.2)  # For the messages to leave.
    raise UserError(reason)


def _least(capacities: list[Capacity]) -> Capacity:
    """Ranks differ a little in their free memory."""
    columns = zip(*(capacity.cache_groups.in_order for capacity in capacities), strict=True)
    full, *windows = (min(caches, key=lambda cache: cache.pages) for caches in columns)
    groups = replace(capacities[0].cache_groups, full=full, windows=tuple(windows))
    return replace(capacities[0], cache_groups=groups)
