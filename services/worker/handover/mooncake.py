"""The transport over Mooncake's transfer engine: RDMA where there is a device, and otherwise TCP.

The sender stages each parcel in registered host memory, and says where over ZeroMQ. A thread of the
receiver reads it from there, and then answers, which frees the place. A place that is not freed in
time is used again, so the reader checks its stamp after the bytes.
"""

import os
import secrets
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import structlog
import zmq

from outrider.errors import UserError
from outrider.protocol.codec import ProtocolError, decode, encode
from outrider.protocol.handover import Dropped, Parcel, Staged
from outrider.protocol.settings import Endpoint
from outrider.protocol.shipments import Destination
from outrider.protocol.sockets import host_towards, tcp_address
from outrider.worker.handover.links import PLACES, Inlet, Links
from outrider.worker.handover.packing import PARCEL_BYTES
from outrider.worker.transfers import Array

READ_S = 5
STAMP_BYTES = 8

log = structlog.get_logger()


class _Engines:
    """An engine goes by one address, so there is one for each that peers reach this host at."""

    def __init__(self, devices: str, memory: Array) -> None:
        self._rdma = bool(devices) or any(Path("/sys/class/infiniband").glob("*"))
        usual = {"MC_LOG_LEVEL": "ERROR", "MC_TRANSFER_TIMEOUT": str(READ_S)}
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


class MooncakeSender:
    def __init__(self, key: str, devices: str) -> None:
        self._places = np.zeros((PLACES, STAMP_BYTES + PARCEL_BYTES), np.uint8)
        self._engines = _Engines(devices, self._places)
        self._links = Links(key)

    def send(self, to: Destination, parcel: Parcel, payload: Array) -> None:
        try:
            _, session = self._engines.towards(tcp_address(to.host, to.port))
        except OSError as error:
            self._links.lose(to, parcel.key, f"has no way there: {error}")
            return
        place, stamp = self._links.free_place(), 1 + secrets.randbits(62)
        memory = self._places[place]
        memory[:STAMP_BYTES].view("<u8")[0] = stamp  # First, so that the old one is void.
        memory[STAMP_BYTES:][: len(payload)] = payload
        staged = Staged(session, memory.ctypes.data, len(payload), stamp)
        self._links.send(to, place, parcel, encode(staged))

    def losses(self) -> list[Dropped]:
        return self._links.losses()


class _Reader:
    def __init__(self, devices: str) -> None:
        self._buffer = np.zeros(STAMP_BYTES + PARCEL_BYTES, np.uint8)
        self._engines = _Engines(devices, self._buffer)
        self._shunned = "", 0.0  # Each read from a dead sender would take its whole time-out.

    def __call__(self, body: zmq.Frame) -> zmq.Frame:
        if not isinstance(staged := decode(body.bytes), Staged) or staged.size > PARCEL_BYTES:
            raise ProtocolError("it is no staged parcel")
        session, own = staged.session, self._buffer.ctypes.data
        if session == self._shunned[0] and time.monotonic() < self._shunned[1]:
            raise OSError(f"reading from {session} failed just now")
        engine, _ = self._engines.towards(f"tcp://{session}")
        for offset, size in ((STAMP_BYTES, staged.size), (0, STAMP_BYTES)):
            if engine.transfer_sync_read(session, own + offset, staged.address + offset, size):
                self._shunned = session, time.monotonic() + 1
                raise OSError(f"reading from {session} failed")
        if self._buffer[:STAMP_BYTES].view("<u8")[0] != staged.stamp:
            raise OSError(f"{session} had given up on it")
        return zmq.Frame(self._buffer[STAMP_BYTES:][: staged.size].tobytes())


def mooncake_receiver(endpoint: Endpoint, devices: str) -> Inlet:
    return Inlet(endpoint, _Reader(devices))
