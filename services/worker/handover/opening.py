"""From settings to a courier and its transport."""

import socket
from collections.abc import Callable
from typing import assert_never

from outrider.config.hosts import is_loopback
from outrider.launch.contract import ServiceContext
from outrider.protocol.settings import DecodeMode, Endpoint, PrefillMode, Transport, Unified
from outrider.protocol.shipments import Destination
from outrider.protocol.sockets import host_towards, tcp_address
from outrider.worker.handover.couriers import Courier, Idle, Lander, Shipper
from outrider.worker.handover.mooncake import MooncakeSender, mooncake_receiver
from outrider.worker.handover.packing import Packer, Seat
from outrider.worker.handover.transport import Receiver, Sender
from outrider.worker.handover.zeromq import ZmqSender, zmq_receiver


def open_courier(context: ServiceContext) -> Callable[[Packer], Courier]:
    """The transport opens at once, so that a fault of its own shows before the weights load."""
    size, key = context.settings.topology.group_size, context.launch.cluster_key
    seat = Seat(context.process.rank % size, size)
    match mode := context.settings.disaggregation:
        case Unified():
            return lambda _: Idle()
        case PrefillMode():
            sender = open_sender(mode.transport, key)
            return lambda packer: Shipper(packer, seat, sender)
        case DecodeMode():
            bound, named = _hosts(context, mode)
            local_rank = context.settings.topology.local_rank(context.process.rank)
            address = tcp_address(bound, mode.first_port and mode.first_port + local_rank)
            endpoint = Endpoint(address, "" if is_loopback(bound) else key)
            receiver = open_receiver(mode.transport, endpoint)
            at = Destination(named, receiver.port, bool(endpoint.key))
            return lambda packer: Lander(packer, seat, receiver, at)
        case _:
            assert_never(mode)


def open_sender(transport: Transport, key: str) -> Sender:
    if transport.backend == "mooncake":
        return MooncakeSender(key, transport.ib_devices)
    return ZmqSender(key)


def open_receiver(transport: Transport, endpoint: Endpoint) -> Receiver:
    if transport.backend == "mooncake":
        return mooncake_receiver(endpoint, transport.ib_devices)
    return zmq_receiver(endpoint)


def _hosts(context: ServiceContext, mode: DecodeMode) -> tuple[str, str]:
    """The address to listen on, and that of its `Destination`."""
    link = context.scheduler[0]
    if link.is_tcp and not is_loopback(own := host_towards(link.address)):
        return own, own
    if mode.on_loopback:
        return "127.0.0.1", "127.0.0.1"
    # A prefill instance's name may not resolve yet, so the route to it is not known.
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0", ""
