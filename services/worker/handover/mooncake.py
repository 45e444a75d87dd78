"""The transport over Mooncake's transfer engine: RDMA where there is a device, and otherwise TCP.

The sender stages each parcel in registered host memory, and says where over ZeroMQ. A thread of the
receiver reads it from there, and then answers, which frees the place. A place that is not freed in
time is used again, so the reader checks its stamp after the bytes.
"""

import os
import secrets
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import structlog
import zmq

from outrider.errors import UserError
from outrider.protocol.codec import ProtocolError, decode, encode
from outrider.protocol.handover import Parcel, Staged
from outrider.protocol.settings import Endpoint
from outrider.protocol.shipments import Destination
from outrider.protocol.sockets import Socket, host_towards, readable, tcp_address, wait_for_any
from outrider.worker.handover.packing import PARCEL_BYTES
from outrider.worker.handover.transport import STALL_S
from outrider.worker.handover.zeromq import RECEIVED_PARCELS, Links, listen, next_parcel
from outrider.worker.transfers import Array

PLACES = 16
STAMP_BYTES = 8

log = structlog.get_logger()


class _Engines:
    """An engine goes by one address, so there is one for each that peers reach this host at."""

    def __init__(self, devices: str, memory: Array) -> None:
        self._rdma = bool(devices) or any(Path("/sys/class/infiniband").glob("*"))
        usual = {"MC_LOG_LEVEL": "ERROR", "MC_TRANSFER_TIMEOUT": str(STALL_S)}
        for name, value in (usual | ({} if self._rdma else {"MC_FORCE_TCP": "1"})).items():
            os.environ.setdefault(name, value)
        try:
            self._kind = import_module("mooncake.engine").TransferEngine
        except ImportError as error:
            raise UserError(
                f"Mooncake does not load, perhaps for want of libibverbs: {error}"
            ) from None
        self._devices = devices
        self._memory = memory
        self._open: dict[str, tuple[Any, str]] = {}
        log.info("KV moves through Mooncake", protocol="rdma" if self._rdma else "tcp")

    def towards(self, address: str) -> tuple[Any, str]:
        """With the name by which others read from it."""
        if (host := host_towards(address)) not in self._open:
            engine, protocol = self._kind(), "rdma" if self._rdma else "tcp"
            if engine.initialize(host, "P2PHANDSHAKE", protocol, self._devices) or (
                engine.register_memory(self._memory.ctypes.data, self._memory.nbytes)
            ):
                raise OSError(f"Mooncake did not start on {host}")
            self._open[host] = (
                engine,
                tcp_address(host, engine.get_rpc_port()).removeprefix("tcp://"),
            )
        return self._open[host]


class _Loan(NamedTuple):
    place: int
    to: Destination
    since: float


class MooncakeSender:
    def __init__(self, key: str, devices: str) -> None:
        self._places = np.zeros((PLACES, STAMP_BYTES + PARCEL_BYTES), np.uint8)
        self._engines = _Engines(devices, self._places)
        self._links = Links(zmq.DEALER, key)
        self._free = list(range(PLACES))
        self._loans: dict[bytes, _Loan] = {}  # By stamp, oldest first.

    def send(self, to: Destination, parcel: Parcel, payload: Array) -> bool:
        try:
            _, session = self._engines.towards(tcp_address(to.host, to.port))
        except OSError as error:
            log.warning("A destination cannot be reached", reason=str(error))
            return False
        if to in self._make_room():
            return False
        stamp = (number := 1 + secrets.randbits(62)).to_bytes(STAMP_BYTES, "little")
        self._loans[stamp] = _Loan(index := self._free.pop(), to, time.monotonic())
        place = self._places[index]
        place[:STAMP_BYTES] = np.frombuffer(stamp, np.uint8)  # First, so the old one is void.
        place[STAMP_BYTES:][: len(payload)] = payload
        staged = Staged(session, place.ctypes.data, len(payload), number)
        return self._links.send(to, encode(parcel), encode(staged))

    def tidy(self) -> None:
        self._links.tidy()

    def _make_room(self) -> list[Destination]:
        """Returns any destination that it had to give up on."""
        while True:
            for socket in self._links.sockets.values():
                while readable(socket):
                    if loan := self._loans.pop(socket.recv(), None):
                        self._free.append(loan.place)
            if self._free:
                return []
            oldest = next(iter(self._loans.values()))
            if (left := oldest.since + STALL_S - time.monotonic()) <= 0:
                stamps = [stamp for stamp, loan in self._loans.items() if loan.to == oldest.to]
                self._free += [self._loans.pop(stamp).place for stamp in stamps]
                self._links.close(oldest.to)
                return [oldest.to]
            wait_for_any(list(self._links.sockets.values()), left)


class MooncakeReceiver:
    def __init__(self, endpoint: Endpoint, devices: str) -> None:
        self._buffer = np.zeros(STAMP_BYTES + PARCEL_BYTES, np.uint8)
        self._engines = _Engines(devices, self._buffer)
        notes, self.port = listen(zmq.ROUTER, endpoint)
        self.socket, passing = (notes.context.socket(kind) for kind in (zmq.PULL, zmq.PUSH))
        self.socket.rcvhwm = passing.sndhwm = RECEIVED_PARCELS
        self.socket.bind("inproc://parcels")
        passing.connect("inproc://parcels")
        threading.Thread(target=self._fetch, args=(notes, passing), daemon=True).start()

    def receive(self) -> list[tuple[Parcel, Array]]:
        return next_parcel(self.socket)

    def _fetch(self, notes: Socket, passing: Socket) -> None:
        failed = ""  # Each read from a dead sender would take its whole time-out.
        while True:
            route, *frames = notes.recv_multipart()
            try:
                if len(frames) != 2 or not isinstance(staged := decode(frames[1]), Staged):
                    raise ProtocolError("it is no staged parcel")
                if staged.session == failed and readable(notes):
                    continue
                failed = staged.session
                payload, failed = self._read(staged), ""
            except (ProtocolError, OSError) as error:
                log.warning("Dropped a parcel", reason=str(error))
                continue
            notes.send_multipart([route, self._buffer[:STAMP_BYTES].tobytes()])
            passing.send_multipart([frames[0], payload.data], copy=True)

    def _read(self, staged: Staged) -> Array:
        if staged.size > PARCEL_BYTES:
            raise ProtocolError("it is too large")
        engine, own = self._engines.towards(f"tcp://{staged.session}")[0], self._buffer.ctypes.data
        for offset, size in ((STAMP_BYTES, staged.size), (0, STAMP_BYTES)):
            if engine.transfer_sync_read(
                staged.session, own + offset, staged.address + offset, size
            ):
                raise OSError(f"reading from {staged.session} failed")
        if int.from_bytes(self._buffer[:STAMP_BYTES].tobytes(), "little") != staged.stamp:
            raise OSError(f"{staged.session} had given up on it")
        return self._buffer[STAMP_BYTES:][: staged.size]
