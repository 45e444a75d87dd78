"""What the launcher and a service tell each other, as JSON lines on a socket pair.

The pair is also a lifeline: each end learns of the other's death, by any cause, when it closes.
"""

from msgspec import Struct


class Started(Struct, frozen=True, tag=True):
    pid: int


class Progress(Struct, frozen=True, tag=True):
    """A service that is starting has finished another piece of that work."""

    phase: str  # Such as "loading weights".


class Loaded(Struct, frozen=True, tag=True):
    """A worker has its weights, whose checksum those that succeed it must have too."""

    checksum: int


class Stalled(Struct, frozen=True, tag=True):
    """It cannot start until its files are put back, so it is not in a crash loop."""

    reason: str | None  # None once they are back.


class Alive(Struct, frozen=True, tag=True):
    pass


class Busy(Struct, frozen=True, tag=True):
    """Whether a worker is running requests, which then take the blame if it dies or hangs."""

    busy: bool


class Drained(Struct, frozen=True, tag=True):
    """It was sent `Drain`, has finished its work, and exits."""


class Stopped(Struct, frozen=True, tag=True):
    reason: str
    final: bool = False  # Starting it again would not help.
    blameless: bool = False  # The fault was another process's, so this is no crash loop.


class Exited(Struct, frozen=True, tag=True):
    """From a fork server, about its child."""

    pid: int
    code: int  # A signal's number is negative.


News = Started | Progress | Loaded | Stalled | Alive | Busy | Drained | Stopped
Report = News | Exited


class Drain(Struct, frozen=True, tag=True):
    """Tells a service to finish its work and exit."""


class DroppedLogLines(Struct, frozen=True, tag=True):
    """The launcher's count so far, for one of its services to pass on in its beats."""

    total: int


Order = Drain | DroppedLogLines
