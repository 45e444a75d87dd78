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


class FullCache(Tagged, frozen=True):
    """A cache group that keeps every position. Its pages are numbered from 1."""

    pages: Positive


class Capacity(Record, frozen=True):
    """What only a worker that has loaded the model can know."""

    cache_groups: tuple[FullCache, ...]
    kernel_variant: str  # The instruction set or device that the kernels run on.


class Ready(Tagged, frozen=True):
    """From a worker to the scheduler, which passes it on once every service is connected."""

    capacity: Capacity


class PageCounts(Record, frozen=True):
    total_pages: Count
    free_pages: Count
    cached_pages: Count  # Held by the prefix cache alone.


class Status(Tagged, frozen=True):
    ticket: Count
    epoch: Count
    processes: tuple[Process, ...]
    kv: PageCounts
    running: Count
    waiting: Count
    preemptions: Count
    step_age_s: float  # How long the worker has been on its current step; 0 when idle.
    tokens_per_s: float  # Over the last log interval.
