"""The built-in transport: a parcel's bytes are its message's body, which ZeroMQ does not copy."""

from outrider.protocol.handover import Dropped, Parcel
from outrider.protocol.settings import Endpoint
from outrider.protocol.shipments import Destination
from outrider.worker.handover.links import Inlet, Links
from outrider.worker.transfers import Array


class ZmqSender:
    def __init__(self, key: str) -> None:
        self._links = Links(key)

    def send(self, to: Destination, parcel: Parcel, payload: Array) -> None:
        self._links.send(to, self._links.free_place(), parcel, payload.data)

    def losses(self) -> list[Dropped]:
        return self._links.losses()


def zmq_receiver(endpoint: Endpoint) -> Inlet:
    return Inlet(endpoint, lambda body: body)
