"""ROUTER and DEALER sockets that carry messages, once the handshake has passed."""

import math
import os
import time
from collections.abc import Collection, Iterator, Sequence

import structlog
import zmq
from zmq.utils.monitor import parse_monitor_message

from outrider.protocol import VERSION, curve
from outrider.protocol.codec import Message, ProtocolError, VersionMismatch, decode, encode
from outrider.protocol.control import Hello, Process, Refused, Role, Welcome
from outrider.protocol.settings import Endpoint

# Messages queued on one link before its sender waits. The request limits keep real queues shorter.
QUEUE_LIMIT = 1 << 17
SILENT_HOST_MS = 30_000  # After which a TCP link counts as lost.
FAILED_HANDSHAKES = 3  # One alone may be a listener that is closing.

_REJECTED = zmq.Event.HANDSHAKE_FAILED_PROTOCOL | zmq.Event.HANDSHAKE_FAILED_AUTH
_HANDSHAKE_FAILED = _REJECTED | zmq.Event.HANDSHAKE_FAILED_NO_DETAIL

log = structlog.get_logger()


def this_process(role: Role, rank: int) -> Process:
    return Process(role, rank, os.getpid())


def _open(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.linger = 0
    socket.hwm = QUEUE_LIMIT
    return socket


def _prepare(socket: zmq.Socket[bytes], address: str) -> None:
    if address.startswith("tcp:"):
        socket.ipv6 = "[" in address
        socket.heartbeat_ivl, socket.heartbeat_timeout = SILENT_HOST_MS // 6, SILENT_HOST_MS


def _readable(socket: zmq.Socket[bytes]) -> bool:
    events = socket.getsockopt(zmq.EVENTS)
    assert isinstance(events, int)
    return bool(events & int(zmq.POLLIN))


def _wait(sockets: Sequence[zmq.Socket[bytes]], seconds: float) -> list[zmq.Socket[bytes]]:
    """Those that can be read, once any can or the time is up."""
    timeout = -1 if seconds == math.inf else math.ceil(1000 * max(0, seconds))
    ready = dict(zmq.zmq_poll([(socket, zmq.POLLIN) for socket in sockets], timeout))
    return [socket for socket in sockets if socket in ready]


class Client:
    """The connecting end. It waits for the other, so services may start in any order."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        endpoint: Endpoint,
        process: Process,
        agreed: dict[str, str],
        patience_s: float = math.inf,
    ) -> None:
        self.socket = _open(context, zmq.DEALER)
        self._address = address = endpoint.address
        self._events = self.socket.get_monitor_socket(_HANDSHAKE_FAILED | zmq.Event.DISCONNECTED)
        _prepare(self.socket, address)
        if endpoint.key:
            curve.secure_client(self.socket, endpoint.key)
        self.socket.connect(address)
        self.send(Hello(VERSION, process, agreed))
        try:
            self._await_welcome(f"{address} refused the {process.role}", patience_s)
        except ProtocolError:
            self.socket.close()
            raise

    def send(self, message: Message) -> None:
        self.socket.send(encode(message))

    def receive(self) -> Message:
        return decode(self.socket.recv())

    def receive_unless_lost(self) -> Message:
        if (
            self.socket not in _wait([self.socket, self._events], math.inf)
            and not self.has_message()
        ):
            raise ProtocolError(self.wait_until_lost())
        return self.receive()

    def wait_until_lost(self) -> str:
        """Returns a line that says so. Another thread may call it, while this one uses the link."""
        self._events.recv_multipart()
        return f"the link to {self._address} was lost; the log of its host has the cause"

    def has_message(self) -> bool:
        return _readable(self.socket)

    def pending(self) -> Iterator[Message]:
        """The messages that have arrived, without waiting for more."""
        while self.has_message():
            yield self.receive()

    def _await_welcome(self, refusal: str, patience_s: float) -> None:
        deadline, failures = time.monotonic() + patience_s, 0
        while self.socket not in _wait([self.socket, self._events], deadline - time.monotonic()):
            if time.monotonic() >= deadline:
                raise ProtocolError(
                    f"{self._address} did not answer within {patience_s:g} s (--dist-timeout): "
                    "is node 0 running, with the same --dist-init-addr and --cluster-key?"
                )
            event = parse_monitor_message(self._events.recv_multipart())["event"]
            failures += bool(event & _HANDSHAKE_FAILED)
            # ZeroMQ does not try again after a fault that it can name.
            if failures >= FAILED_HANDSHAKES or event & _REJECTED:
                raise ProtocolError(f"{refusal}: --cluster-key differs, or it is not Outrider")
        match self.receive():
            case Welcome():
                while failures and _readable(self._events):
                    self._events.recv_multipart()
            case Refused(reason):
                raise ProtocolError(f"{refusal}: {reason}")
            case other:
                raise ProtocolError(f"{self._address} answered Hello with {type(other).__name__}")


class Server:
    """The listening end. It drops and counts whatever is not a message from a welcomed peer."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        endpoints: Sequence[Endpoint],
        roles: Collection[Role],
        agreed: dict[str, str],
    ) -> None:
        """Endpoints without a key come first."""
        self.socket = _open(context, zmq.ROUTER)
        self.socket.router_mandatory = True  # Wait or raise, rather than drop silently.
        self.events = self.socket.get_monitor_socket(_HANDSHAKE_FAILED | zmq.Event.DISCONNECTED)
        for endpoint in endpoints:
            self._bind(endpoint)
        self.dropped = 0
        self.departed: list[Process] = []
        self._roles = roles
        self._agreed = agreed
        self._peers: dict[bytes, Process] = {}
        self._routes: dict[tuple[Role, int], bytes] = {}
        self._by_descriptor: dict[int, bytes] = {}
        self._quiet_until = 0.0

    @property
    def peers(self) -> list[Process]:
        return list(self._peers.values())

    def wait(self, seconds: float = math.inf) -> None:
        """Until a message arrives or a peer departs."""
        if self.events in _wait([self.socket, self.events], seconds):
            self.note_events()

    def send(self, role: Role, rank: int, message: Message) -> None:
        self.send_to_all(role, (rank,), message)

    def send_to_all(self, role: Role, ranks: Sequence[int], message: Message) -> None:
        data = encode(message)
        for rank in ranks:
            if route := self._routes.get((role, rank)):
                self._send(route, data)

    def pending(self) -> Iterator[tuple[Process, Message]]:
        """The messages that have arrived, each accepted `Hello` included."""
        while _readable(self.socket):
            route = self.socket.recv()
            frames = self.socket.recv_multipart(copy=False)
            try:
                message = decode(b"".join(frame.buffer for frame in frames))
                if isinstance(message, Hello):
                    self._greet(route, message, frames[0].get(zmq.SRCFD))
                elif route not in self._peers:
                    raise ProtocolError(f"{type(message).__name__} before Hello")
            except VersionMismatch as error:
                self._refuse(route, str(error))
            except ProtocolError as error:
                self.dropped += 1
                log.warning("Dropped a message", reason=str(error), dropped=self.dropped)
            else:
                if route in self._peers:
                    yield self._peers[route], message

    def note_events(self) -> None:
        while _readable(self.events):
            event = parse_monitor_message(self.events.recv_multipart())
            if event["event"] == zmq.Event.DISCONNECTED:
                if route := self._by_descriptor.pop(event["value"], b""):
                    self.departed.append(peer := self._peers.pop(route))
                    del self._routes[peer.role, peer.rank]
            elif time.monotonic() > self._quiet_until:  # Such a peer tries again and again.
                self._quiet_until = time.monotonic() + 5
                log.warning("Refused a peer", reason="--cluster-key differs, or it is not Outrider")

    def _bind(self, endpoint: Endpoint) -> None:
        _prepare(self.socket, endpoint.address)
        if endpoint.key:
            curve.secure_listener(self.socket, endpoint.key)
        try:
            self.socket.bind(endpoint.address)
        except zmq.ZMQError as error:
            reason = zmq.strerror(error.errno or 0)
            raise ProtocolError(f"cannot listen on {endpoint.address}: {reason}") from None

    def _greet(self, route: bytes, hello: Hello, descriptor: int) -> None:
        self.note_events()  # The peer that it replaces may have departed just now.
        peer = hello.process
        problems = [
            f"{name} differs: {self._agreed.get(name)} here, {hello.agreed.get(name)} at the peer"
            for name in sorted(self._agreed.keys() | hello.agreed.keys())
            if self._agreed.get(name) != hello.agreed.get(name)
        ]
        if peer.role not in self._roles:
            problems.append(f"a {peer.role} does not connect here")
        if (peer.role, peer.rank) in self._routes or route in self._peers:
            problems.append(f"rank {peer.rank} is connected already: is a --node-rank repeated?")
        if problems:
            self._refuse(route, "; ".join(problems), role=peer.role, rank=peer.rank)
        elif self._send(route, encode(Welcome())):
            self._routes[peer.role, peer.rank] = self._by_descriptor[descriptor] = route
            self._peers[route] = peer

    def _refuse(self, route: bytes, reason: str, **peer: object) -> None:
        log.warning("Refused a peer", reason=reason, **peer)
        self._send(route, encode(Refused(reason)))

    def _send(self, route: bytes, data: bytes) -> bool:
        """False if the peer has gone, which `departed` will show."""
        try:
            self.socket.send(route, zmq.SNDMORE)
            self.socket.send(data)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True
