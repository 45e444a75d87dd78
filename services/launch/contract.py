"""What the launcher and a service tell each other, as JSON lines on a socket pair.

The pair is also a lifeline: each end learns of the other's death, by any cause, when it closes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from outrider.protocol.control import Process, Role
from outrider.protocol.settings import Addresses, Settings


class Assignment(Struct, frozen=True):
    role: Role
    rank: int
    settings: Settings
    addresses: Addresses
    run_folder: str  # Holds the sockets; whoever outlives the others removes it.
    listeners: tuple[int, ...]  # Descriptors of HTTP sockets that this service inherits.


class Started(Struct, frozen=True, tag=True):
    pass


class Stopped(Struct, frozen=True, tag=True):
    reason: str


Report = Started | Stopped


@dataclass(frozen=True, slots=True)
class ServiceContext:
    """The argument of each service's `run`."""

    process: Process
    settings: Settings
    addresses: Addresses
    listeners: tuple[int, ...]
    started: Callable[[], None]  # To call once the service can do its work.
