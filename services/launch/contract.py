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
from outrider.protocol.client import Client
from outrider.protocol.control import Process, Role
from outrider.protocol.settings import Endpoint, Settings
from outrider.protocol.sockets import Context


class Launch(Struct, frozen=True):
    """What all of a launcher's services are given."""

    settings: Settings
    scheduler: tuple[Endpoint, ...]  # It listens on each; others use the first.
    flags: dict[str, str]  # As in an `Offer`.
    listeners: tuple[int, ...]  # Descriptors of HTTP sockets, which tokenizers inherit.
    api_key: str  # Empty for none. Unlike `Settings`, it is never shown.
    cluster_key: str  # Likewise. Here it is the one that other instances must have.
    tls: Plain | Tls  # Of the HTTP sockets.

    def __repr__(self) -> str:
        return "Launch(...)"


class Assignment(Struct, frozen=True):
    role: Role
    rank: int
    launch: Launch
    run_folder: str  # Holds the sockets; whoever outlives the others removes it.

    @property
    def name(self) -> str:
        topology = self.launch.settings.topology
        several = self.role is Role.WORKER and topology.ranks > 1
        return f"the {self.role}" + f" of {topology.named(self.rank)}" * several


class Started(Struct, frozen=True, tag=True):
    pass


class Alive(Struct, frozen=True, tag=True):
    pass


class Stopped(Struct, frozen=True, tag=True):
    reason: str


class Exited(Struct, frozen=True, tag=True):
    """From a fork server, about its child."""

    pid: int
    code: int  # A signal's number is negative.


Report = Started | Alive | Stopped | Exited


@dataclass(frozen=True, slots=True)
class ServiceContext:
    """The argument of each service's `run`."""

    process: Process
    launch: Launch
    pulse: Pulse
    started: Callable[[], None]  # To call once the service can do its work.
    fail: Callable[[str], NoReturn]  # Ends the process with that reason, from any thread.

    @property
    def settings(self) -> Settings:
        return self.launch.settings

    @property
    def scheduler(self) -> tuple[Endpoint, ...]:
        return self.launch.scheduler

    def connect(self, sockets: Context) -> Client:
        greeting = self.process, self.settings.agreed(), self.settings.dist_timeout
        return Client(sockets, self.scheduler[0], *greeting)

    def follow(self, scheduler: Client) -> None:
        """A service of another launcher has only its link to learn that the scheduler has ended."""
        if self.scheduler[0].is_tcp:
            threading.Thread(
                target=lambda: self.fail(scheduler.wait_until_lost()), daemon=True
            ).start()
