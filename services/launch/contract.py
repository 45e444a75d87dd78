"""What the launcher and a service tell each other, as JSON lines on a socket pair.

The pair is also a lifeline: each end learns of the other's death, by any cause, when it closes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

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

    @property
    def name(self) -> str:
        topology = self.settings.topology
        several = self.role is Role.WORKER and topology.ranks > 1
        return f"the {self.role}" + f" of {topology.named(self.rank)}" * several


class Started(Struct, frozen=True, tag=True):
    pass


class Stopped(Struct, frozen=True, tag=True):
    reason: str


class Exited(Struct, frozen=True, tag=True):
    """From a fork server, about its child."""

    pid: int
    code: int  # A signal's number is negative.


Report = Started | Stopped | Exited


@dataclass(frozen=True, slots=True)
class ServiceContext:
    """The argument of each service's `run`."""

    process: Process
    settings: Settings
    addresses: Addresses
    listeners: tuple[int, ...]
    started: Callable[[], None]  # To call once the service can do its work.
    fail: Callable[[str], NoReturn]  # Ends the process with that reason, from any thread.
