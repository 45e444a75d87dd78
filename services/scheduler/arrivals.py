"""Start-up: waiting for every rank, introducing them, and finding the capacity that they share."""

import time
from collections.abc import Sequence
from typing import NoReturn

import structlog
from msgspec.structs import replace

from outrider.errors import UserError
from outrider.protocol.control import Arrived, Capacity, Meet, Process, Ready, Refused, Role
from outrider.protocol.server import Server
from outrider.protocol.settings import Settings
from outrider.protocol.topology import Topology
from outrider.scheduler.peers import Peers

REMINDER_S = 15
# A worker's launcher knows why it ended, and this gives it time to say so first.
GRACE_S = 1.0

log = structlog.get_logger()


class Arrivals:
    def __init__(self, peers: Peers, settings: Settings) -> None:
        self._peers = peers
        self._server = peers.server
        self._settings = settings
        self._topology = settings.topology
        self._variants: dict[int, str] = {}  # By rank, as are the next two.
        self._meetings: dict[int, Meet] = {}
        self._capacities: dict[int, Capacity] = {}
        self._reminded = time.monotonic()

    def wait(self) -> Capacity:
        server, topology = self._server, self._topology
        deadline = time.monotonic() + self._settings.dist_timeout
        while missing := self._missing(self._variants):
            if (left := deadline - time.monotonic()) <= 0:
                patience = f"{self._settings.dist_timeout:g} s (--dist-timeout)"
                give_up(server, topology, f"{missing} did not arrive within {patience}")
            self._listen(min(left, REMINDER_S), f"Waiting for {missing} to arrive")
            for peer in self._peers.departures():
                if peer.role is Role.WORKER:  # It may yet be started again.
                    self._variants.pop(peer.rank, "")
                    self._capacities.pop(peer.rank, None)
        self._check_variants()
        for first, meet in self._meetings.items():
            server.send_to_all(Role.WORKER, topology.replica_ranks(first // topology.tp_size), meet)
        while missing := self._missing(self._capacities):
            self._listen(REMINDER_S, f"Waiting for {missing} to load the model")
            check_workers(self._peers.departures(), server, topology)
        return _least(list(self._capacities.values()))

    def _missing(self, reported: dict[int, str] | dict[int, Capacity]) -> str:
        ranks = [rank for rank in range(self._topology.ranks) if rank not in reported]
        return ", ".join(map(self._topology.named, ranks))

    def _listen(self, seconds: float, reminder: str) -> None:
        if self._topology.ranks > 1 and time.monotonic() - self._reminded > REMINDER_S:
            self._reminded = time.monotonic()
            log.info(reminder)
        self._server.wait(seconds)
        for peer, message in self._peers.pending():
            match message:
                case Meet():
                    self._meetings[peer.rank] = message
                case Arrived(variant):
                    self._variants[peer.rank] = variant
                case Ready(capacity):
                    self._capacities[peer.rank] = capacity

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


def check_workers(departed: Sequence[Process], server: Server, topology: Topology) -> None:
    """The others would wait for it in a collective for ever."""
    if gone := [peer for peer in departed if peer.role is Role.WORKER]:
        time.sleep(GRACE_S)
        reason = f"{topology.named(gone[0].rank)} has gone; the log of its host has the cause"
        give_up(server, topology, reason)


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
