"""How parcels get from one instance to another."""

from typing import Protocol

from outrider.protocol.handover import Dropped, Parcel
from outrider.protocol.shipments import Destination
from outrider.protocol.sockets import Socket
from outrider.worker.transfers import Array


class Sender(Protocol):
    def send(self, to: Destination, parcel: Parcel, payload: Array) -> None:
        """Takes the payload over, and waits, for a bounded time, only if much is on its way."""

    def losses(self) -> list[Dropped]:
        """Since the last call. Every parcel either arrives or shows here before long."""


class Receiver(Protocol):
    port: int
    socket: Socket  # It can be read when a parcel has arrived.

    def receive(self) -> list[tuple[Parcel, Array]]:
        """The next that has arrived, if any, in each sender's order. It never waits."""
