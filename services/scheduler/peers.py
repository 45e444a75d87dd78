"""The services around the scheduler: briefing new ones, introducing them, and hearing from them.

Tokenizers and detokenizers may come and go at any time, also while the model loads.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterator

import msgspec
import structlog
import zmq

from outrider.errors import UserError
from outrider.launch.contract import ServiceContext
from outrider.protocol.codec import Message
from outrider.protocol.control import (
    Briefing,
    Detokenizers,
    Enquiry,
    Hello,
    Listening,
    Offer,
    Process,
    Ready,
    Refused,
    Role,
)
from outrider.protocol.handover import Dropped
from outrider.protocol.server import Server
from outrider.protocol.status import RECENT_REQUESTS, Beat, Counts, ProcessStatus, Tally

ROLES = frozenset({Role.TOKENIZER, Role.WORKER, Role.DETOKENIZER})

log = structlog.get_logger()


class Peers:
    def __init__(self, context: ServiceContext) -> None:
        settings = context.settings
        self.server = Server(
            zmq.Context(), context.scheduler, ROLES, settings.agreed(), self._brief
        )
        self.counts: Counts = {}
        self.recent: deque[bytes] = deque(maxlen=RECENT_REQUESTS)
        self._context = context
        self._alone = context.scheduler[0].is_tcp
        # A rank is never given twice, so no late message can reach its next holder.
        self._ranks = {role: itertools.count() for role in ROLES}
        self._detokenizers: dict[int, str] = {}
        self._for_tokenizers: list[Ready] = []
        self._beats: dict[Process, tuple[float, Beat]] = {}

    def pending(self) -> Iterator[tuple[Process, Message]]:
        """The messages that have arrived, but for those that it deals with itself."""
        for peer, message in self.server.pending():
            match message:
                case Beat():
                    self.hear(peer, message)
                case Tally(counts, requests):
                    self.recent += requests
                    for name, row in counts.items():
                        both = itertools.zip_longest(self.counts.get(name, ()), row, fillvalue=0.0)
                        self.counts[name] = [old + new for old, new in both]
                case Hello():
                    self._welcome(peer)
                case Dropped():
                    self._tell_tokenizers(message)
                case Listening(address):
                    self._detokenizers[peer.rank] = address
                    self._tell_tokenizers(self._roster())
                case _:
                    yield peer, message

    def departures(self) -> list[Process]:
        """Since the last call."""
        departed, self.server.departed = self.server.departed, []
        for peer in departed:
            self._beats.pop(peer, ())
            if self._alone:
                log.warning(f"A {peer.role} has left", rank=peer.rank)
            if peer.role is Role.DETOKENIZER and self._detokenizers.pop(peer.rank, ""):
                self._tell_tokenizers(self._roster())
        return departed

    def announce(self, ready: Ready) -> None:
        for process, (_, beat) in self._beats.items():  # Workers give none while they load.
            self.hear(process, beat)
        self._for_tokenizers = [ready]
        self._tell_tokenizers(ready)

    def hear(self, process: Process, beat: Beat) -> None:
        self._beats[process] = time.monotonic(), beat

    def states(self) -> tuple[ProcessStatus, ...]:
        now, order = time.monotonic(), list(Role)
        states = [ProcessStatus(p, now - heard, beat) for p, (heard, beat) in self._beats.items()]
        return tuple(sorted(states, key=lambda s: (order.index(s.process.role), s.process.rank)))

    def _welcome(self, peer: Process) -> None:
        self.hear(peer, Beat(0, 0.0))
        if self._alone:
            log.info(f"A {peer.role} has joined", rank=peer.rank)
        if peer.role is Role.TOKENIZER:
            self.server.send(peer.role, peer.rank, self._roster())
            for ready in self._for_tokenizers:
                self.server.send(peer.role, peer.rank, ready)

    def _roster(self) -> Detokenizers:
        return Detokenizers(tuple(self._detokenizers.items()))

    def _tell_tokenizers(self, message: Message) -> None:
        ranks = [peer.rank for peer in self.server.peers if peer.role is Role.TOKENIZER]
        self.server.send_to_all(Role.TOKENIZER, ranks, message)

    def _compare(self, offer: Offer) -> None:
        """The settings in force are those of the first worker to offer any."""
        settings, held = self._context.settings, self._context.launch.flags
        names = sorted(n for n in held.keys() | offer.flags if held.get(n) != offer.flags.get(n))
        vacant = all(peer.role is not Role.WORKER for peer in self.server.peers)
        if names and vacant and self._alone and settings.topology.nnodes == 1:
            raise UserError(f"the worker now has another {', '.join(names)}; start again")
        if names:
            log.warning("A worker's flags differ from the first's, which hold", flags=names)

    def _brief(self, enquiry: Enquiry) -> list[Briefing | Refused]:
        role, context = enquiry.role, self._context
        if role not in ROLES or not (self._alone or role is Role.WORKER):
            return [Refused(f"this server has its own {role}")]
        for offer in enquiry.offers:
            self._compare(offer)
        unused = (rank for rank in self._ranks[role] if not self.server.has(role, rank))
        ranks = tuple(itertools.islice(unused, enquiry.processes))
        return [Briefing(Offer(msgspec.json.encode(context.settings), context.launch.flags), ranks)]
