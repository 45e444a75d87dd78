"""How parcels get from one instance to another."""

from typing import Protocol

from outrider.protocol.handover import Parcel
from outrider.protocol.shipments import Destination
from outrider.protocol.sockets import Socket
from outrider.worker.transfers import Array

STALL_S = 5  # The longest that a destination which takes nothing may hold up a prefill worker.


class Sender(Protocol):
    def send(self, to: Destination, parcel: Parcel, payload: Array) -> bool:
        """Takes the payload over, and waits only if much is queued. False if it was dropped."""

    def tidy(self) -> None:
        """Lets go of destinations that have been idle for long, and of what they did not take."""


class Receiver(Protocol):
    port: int
    socket: Socket  # It can be read when a parcel has arrived.

    def receive(self) -> list[tuple[Parcel, Array]]:
        """The next that has arrived, if any, in each sender's order. It never waits."""
