"""What the launcher gives a service to start with."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from outrider.checkpoint.tokenizer_files import TokenizerFiles
from outrider.config.tls import Plain, Tls
from outrider.launch.pulse import Pulse
from outrider.protocol.control import Process, Role
from outrider.protocol.settings import Endpoint, Settings


class Launch(Struct, frozen=True):
    """What all of a launcher's services are given."""

    settings: Settings
    scheduler: tuple[Endpoint, ...]  # It listens on each; others use the first.
    scheduler_name: str  # For a service that starts alone: looked up at each attempt. Else empty.
    flags: dict[str, str]  # As in an `Offer`.
    listeners: tuple[int, ...]  # Descriptors of HTTP sockets, which tokenizers inherit.
    api_keys: tuple[str, ...]  # Unlike `Settings`, they are never shown.
    admin_api_key: str  # Likewise. Empty for none.
    cluster_key: str  # Likewise. Here it is the one that other instances must have.
    tls: Plain | Tls  # Of the HTTP sockets.
    logs_to_terminal: bool  # Through the launcher, so a service cannot tell by itself.

    def __repr__(self) -> str:
        return "Launch(...)"


class Assignment(Struct, frozen=True):
    role: Role
    rank: int
    launch: Launch
    run_folder: str  # Holds the sockets; whoever outlives the others removes it.
    restarts: int
    first_checksum: int | None = None  # Of the weights that this rank first loaded, if it has.
    tokenizer_files: TokenizerFiles | None = None  # For tokenizers and detokenizers.

    @property
    def name(self) -> str:
        topology = self.launch.settings.topology
        several = self.role is Role.WORKER and topology.ranks > 1
        return f"the {self.role}" + f" of {topology.named(self.rank)}" * several


@dataclass(frozen=True, slots=True)
class ServiceContext:
    """The argument of each service's `run`."""

    process: Process
    launch: Launch
    restarts: int
    first_checksum: int | None
    tokenizer_source: TokenizerFiles | Path  # For a `Vocabulary`: the launcher's copy, if any.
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
