"""Messages about the services themselves: the handshake, capacity and status."""

from enum import StrEnum

from outrider.protocol.base import Count, Positive, Record, Tagged


class Role(StrEnum):
    TOKENIZER = "tokenizer"
    SCHEDULER = "scheduler"
    WORKER = "worker"
    DETOKENIZER = "detokenizer"


class Process(Record, frozen=True):
    role: Role
    rank: Count
    pid: Positive


class Hello(Tagged, frozen=True):
    """Opens a connection. In every version, its tag and `version` come first."""

    version: Positive
    process: Process
    agreed: dict[str, str]  # By name: the checkpoint's fingerprint and settings that must match.


class Welcome(Tagged, frozen=True):
    pass


class Refused(Tagged, frozen=True):
    """The same in every version, so that any peer can show the reason."""

    reason: str


class Arrived(Tagged, frozen=True):
    """A worker has opened its device."""

    kernel_variant: str


class Meet(Tagged, frozen=True):
    """Where a replica's ranks find each other. Its first rank says so before `Arrived`.

    The scheduler tells them all once every rank has arrived.
    """

    host: str
    port: Positive


class FullCache(Record, frozen=True):
    """The pages of the layers that keep every position. A group's are numbered from 1."""

    pages: Positive
    token_bytes: Count


class WindowCache(Record, frozen=True):
    """The pages of the layers in which a query sees `window` keys, with its own."""

    pages: Positive
    token_bytes: Count
    window: Positive


def window_pages(window: int, page_size: int, rows: int, chunk: int) -> int:
    """The most that so many rows hold, with two steps of that many prompt tokens in flight."""
    return rows * -(-(window + 2 * page_size - 1) // page_size) + -(-2 * chunk // page_size)


class CacheGroups(Record, frozen=True):
    full: FullCache
    windows: tuple[WindowCache, ...]

    @property
    def in_order(self) -> tuple[FullCache | WindowCache, ...]:
        """The order of everything that has one entry for each group."""
        return self.full, *self.windows


class Capacity(Record, frozen=True):
    """What only a worker that has loaded the model can know."""

    cache_groups: CacheGroups
    kernel_variant: str  # The instruction set or device that the kernels run on.


class Ready(Tagged, frozen=True):
    """From each worker to the scheduler, which passes on the capacity that they all have."""

    capacity: Capacity


class PageCounts(Record, frozen=True):
    total_pages: Count
    free_pages: Count
    cached_pages: Count  # Held by the prefix cache alone.


class GroupStatus(Record, frozen=True):
    kv: tuple[PageCounts, ...]  # For each cache group.
    running: Count
    waiting: Count
    preemptions: Count
    tokens_per_s: float  # Over the last log interval.
    accept_length: float  # Tokens for each decode step of a row, since the start.


class Status(Tagged, frozen=True):
    ticket: Count
    epoch: Count
    processes: tuple[Process, ...]
    step_age_s: float  # The longest that a replica has been on its current step; 0 when idle.
    dp_groups: tuple[GroupStatus, ...]
