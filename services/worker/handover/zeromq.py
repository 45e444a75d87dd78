"""The built-in transport: a parcel and its bytes as two frames, which ZeroMQ does not copy."""

import time

import numpy as np
import structlog
import zmq

from outrider.protocol import curve
from outrider.protocol.codec import ProtocolError, decode, encode
from outrider.protocol.handover import Parcel
from outrider.protocol.settings import Endpoint
from outrider.protocol.shipments import Destination
from outrider.protocol.sockets import Socket, readable, tcp_address
from outrider.worker.handover.packing import PARCEL_BYTES
from outrider.worker.handover.transport import STALL_S
from outrider.worker.transfers import Array

SENT_PARCELS, RECEIVED_PARCELS = 32, 8  # Queued for each peer, beyond which the sender waits.
IDLE_S = 60

log = structlog.get_logger()


class Links:
    """A socket for each destination that is in use."""

    def __init__(self, kind: int, key: str) -> None:
        self.sockets: dict[Destination, Socket] = {}
        self._context = zmq.Context()
        self._kind = kind
        self._key = key
        self._used: dict[Destination, float] = {}

    def send(self, to: Destination, *frames: bytes | memoryview) -> bool:
        self._used[to] = time.monotonic()
        try:
            (self.sockets.get(to) or self._open(to)).send_multipart(frames, copy=False)
        except zmq.ZMQError:
            self.close(to)
            return False
        return True

    def tidy(self) -> None:
        for to in [to for to, used in self._used.items() if time.monotonic() - used > IDLE_S]:
            self.close(to)

    def close(self, to: Destination) -> None:
        if self._used.pop(to, 0) and (socket := self.sockets.pop(to, None)):
            socket.close()

    def _open(self, to: Destination) -> Socket:
        socket = self.sockets[to] = self._context.socket(self._kind)
        socket.linger, socket.sndhwm, socket.sndtimeo = 0, SENT_PARCELS, 1000 * STALL_S
        socket.ipv6 = ":" in to.host
        if to.encrypted:
            curve.secure_client(socket, self._key)
        socket.connect(tcp_address(to.host, to.port))
        return socket


def listen(kind: int, endpoint: Endpoint) -> tuple[Socket, int]:
    """With the port that it got."""
    socket = zmq.Context().socket(kind)
    socket.linger, socket.rcvhwm, socket.maxmsgsize = 0, RECEIVED_PARCELS, 4 * PARCEL_BYTES
    socket.ipv6 = "[" in endpoint.address
    if endpoint.key:
        curve.secure_listener(socket, endpoint.key)
    try:
        socket.bind(endpoint.address)
    except zmq.ZMQError as error:
        reason = zmq.strerror(error.errno or 0)
        raise ProtocolError(f"cannot listen for KV on {endpoint.address}: {reason}") from None
    return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def next_parcel(socket: Socket) -> list[tuple[Parcel, Array]]:
    if not readable(socket):
        return []
    head, *rest = socket.recv_multipart(copy=False)
    try:
        if not isinstance(parcel := decode(head.bytes), Parcel) or len(rest) != 1:
            raise ProtocolError("it is no parcel")
    except ProtocolError as error:
        log.warning("Dropped a message", reason=str(error))
        return []
    return [(parcel, np.frombuffer(rest[0].buffer, np.uint8))]


class ZmqSender:
    def __init__(self, key: str) -> None:
        self._links = Links(zmq.PUSH, key)

    def send(self, to: Destination, parcel: Parcel, payload: Array) -> bool:
        return self._links.send(to, encode(parcel), payload.data)

    def tidy(self) -> None:
        self._links.tidy()


class ZmqReceiver:
    def __init__(self, endpoint: Endpoint) -> None:
        self.socket, self.port = listen(zmq.PULL, endpoint)

    def receive(self) -> list[tuple[Parcel, Array]]:
        return next_parcel(self.socket)
