"""What the launcher and a service tell each other, as JSON lines on a socket pair.

The pair is also a lifeline: each end learns of the other's death, by any cause, when it closes.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from msgspec import Struct

from outrider.config.tls import Plain, Tls
from outrider.launch.pulse import Pulse
from outrider.protocol.control import Process, Role
from outrider.protocol.settings import Endpoint, Settings

DRAIN = b"d"  # All that a launcher says after the assignment.


class Launch(Struct, frozen=True):
    """What all of a launcher's services are given."""

    settings: Settings
    scheduler: tuple[Endpoint, ...]  # It listens on each; others use the first.
    scheduler_name: str  # For a service that starts alone: looked up at each attempt. Else empty.
    flags: dict[str, str]  # As in an `Offer`.
    listeners: tuple[int, ...]  # Descriptors of HTTP sockets, which tokenizers inherit.
    api_key: str  # Empty for none. Unlike `Settings`, it is never shown.
    admin_api_key: str  # Likewise.
    cluster_key: str  # Likewise. Here it is the one that other instances must have.
    tls: Plain | Tls  # Of the HTTP sockets.

    def __repr__(self) -> str:
        return "Launch(...)"


class Assignment(Struct, frozen=True):
    role: Role
    rank: int
    launch: Launch
    run_folder: str  # Holds the sockets; whoever outlives the others removes it.
    restarts: int
    first_checksum: int | None = None  # Of the weights that this rank first loaded, if it has.

    @property
    def name(self) -> str:
        topology = self.launch.settings.topology
        several = self.role is Role.WORKER and topology.ranks > 1
        return f"the {self.role}" + f" of {topology.named(self.rank)}" * several


class Started(Struct, frozen=True, tag=True):
    pid: int


class Loaded(Struct, frozen=True, tag=True):
    """A worker has its weights, whose checksum those that succeed it must have too."""

    checksum: int


class Stalled(Struct, frozen=True, tag=True):
    """It cannot start until its files are put back, so it is not in a crash loop."""

    reason: str | None  # None once they are back.


class Alive(Struct, frozen=True, tag=True):
    pass


class Drained(Struct, frozen=True, tag=True):
    """It was sent `DRAIN`, has finished its work, and exits."""


class Stopped(Struct, frozen=True, tag=True):
    reason: str
    final: bool = False  # Starting it again would not help.


class Exited(Struct, frozen=True, tag=True):
    """From a fork server, about its child."""

    pid: int
    code: int  # A signal's number is negative.


Report = Started | Loaded | Stalled | Alive | Drained | Stopped | Exited


@dataclass(frozen=True, slots=True)
class ServiceContext:
    """The argument of each service's `run`."""

    process: Process
    launch: Launch
    restarts: int
    first_checksum: int | None
    pulse: Pulse
    draining: threading.Event  # Then `run` returns as soon as it has nothing to do.
    started: Callable[[], None]  # To call once the service can do its work.
    loaded: Callable[[int], None]  # Reports `Loaded`.
    stalled: Callable[[str | None], None]  # Reports `Stalled`.
    fail: Callable[[str], NoReturn]  # Ends the process with that reason, from any thread.
    leave: Callable[[], NoReturn]  # Ends it as drained, from any thread.

    @property
    def settings(self) -> Settings:
        return self.launch.settings

    @property
    def scheduler(self) -> tuple[Endpoint, ...]:
        return self.launch.scheduler
