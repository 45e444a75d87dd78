"""ROUTER and DEALER sockets that carry messages, once the handshake has passed."""

import os
from collections.abc import Collection, Iterator

import structlog
import zmq

from outrider.protocol import VERSION
from outrider.protocol.codec import Message, ProtocolError, VersionMismatch, decode, encode
from outrider.protocol.control import Hello, Process, Refused, Role, Welcome

# Messages queued on one link before its sender waits. The request limits keep real queues shorter.
QUEUE_LIMIT = 1 << 17

log = structlog.get_logger()


def this_process(role: Role, rank: int) -> Process:
    return Process(role, rank, os.getpid())


def _open(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.linger = 0
    socket.hwm = QUEUE_LIMIT
    return socket


def _readable(socket: zmq.Socket[bytes]) -> bool:
    events = socket.getsockopt(zmq.EVENTS)
    assert isinstance(events, int)
    return bool(events & int(zmq.POLLIN))


class Client:
    """The connecting end. It waits for the other, so services may start in any order."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        process: Process,
        agreed: dict[str, str],
    ) -> None:
        self.socket = _open(context, zmq.DEALER)
        self.socket.connect(address)
        self.send(Hello(VERSION, process, agreed))
        match self.receive():
            case Welcome():
                pass
            case Refused(reason):
                self.socket.close()
                raise ProtocolError(f"{address} refused the {process.role}: {reason}")
            case other:
                raise ProtocolError(f"{address} answered Hello with {type(other).__name__}")

    def send(self, message: Message) -> None:
        self.socket.send(encode(message))

    def receive(self) -> Message:
        return decode(self.socket.recv())

    def has_message(self) -> bool:
        return _readable(self.socket)

    def pending(self) -> Iterator[Message]:
        """The messages that have arrived, without waiting for more."""
        while self.has_message():
            yield self.receive()


class Server:
    """The listening end. It drops and counts whatever is not a message from a welcomed peer."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        roles: Collection[Role],
        agreed: dict[str, str],
    ) -> None:
        self.socket = _open(context, zmq.ROUTER)
        self.socket.router_mandatory = True  # Wait or raise, rather than drop silently.
        self.socket.bind(address)
        self.dropped = 0
        self._roles = roles
        self._agreed = agreed
        self._peers: dict[bytes, Process] = {}
        self._routes: dict[tuple[Role, int], bytes] = {}

    @property
    def peers(self) -> list[Process]:
        return list(self._peers.values())

    def send(self, role: Role, rank: int, message: Message) -> None:
        self._send(self._routes[role, rank], message)

    def pending(self) -> Iterator[tuple[Process, Message]]:
        """The messages that have arrived, each accepted `Hello` included."""
        while _readable(self.socket):
            route, *frames = self.socket.recv_multipart()
            try:
                message = decode(b"".join(frames))
                if isinstance(message, Hello):
                    self._greet(route, message)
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

    def _greet(self, route: bytes, hello: Hello) -> None:
        peer = hello.process
        problems = [
            f"{name} differs: {self._agreed.get(name)} here, {hello.agreed.get(name)} at the peer"
            for name in sorted(self._agreed.keys() | hello.agreed.keys())
            if self._agreed.get(name) != hello.agreed.get(name)
        ]
        if peer.role not in self._roles:
            problems.append(f"a {peer.role} does not connect here")
        if problems:
            self._refuse(route, "; ".join(problems))
            return
        if replaced := self._routes.get((peer.role, peer.rank)):
            del self._peers[replaced]
        self._routes[peer.role, peer.rank] = route
        self._peers[route] = peer
        self._send(route, Welcome())

    def _refuse(self, route: bytes, reason: str) -> None:
        log.warning("Refused a peer", reason=reason)
        self._send(route, Refused(reason))

    def _send(self, route: bytes, message: Message) -> None:
        try:
            self.socket.send(route, zmq.SNDMORE)
            self.socket.send(encode(message))
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            # The launcher watches processes and reports the cause; this end only notes the loss.
            log.warning("A peer has gone", message=type(message).__name__)
