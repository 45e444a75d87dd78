"""Ending an epoch, and beginning the next.

Whatever the fault, the scheduler drops every link, as its own death would. All then connect again,
and the tokenizers submit their requests anew, with what they have delivered.
"""

from typing import Literal

from outrider.protocol.base import Count, Record, Tagged
from outrider.protocol.control import Capacity
from outrider.protocol.status import Counts

STRIKES_TO_RUN_ALONE = 2

Cause = Literal["death", "exception", "memory", "stop"]


class Faulted(Tagged, frozen=True):
    """A worker's step has raised. It runs no other in this epoch."""

    reason: str
    out_of_memory: bool


class Parting(Tagged, frozen=True):
    """A worker was told to stop, so its departure is no crash."""


class Blame(Record, frozen=True):
    present: tuple[Count, ...]  # The keys of the requests in the step that failed.
    convicted: tuple[Count, ...]  # That of the one that ran alone in it, on trial.


class Ending(Tagged, frozen=True):
    """The scheduler's last word to the tokenizers, if it lives to say one."""

    reason: str
    blame: Blame


class Stalled(Tagged, frozen=True):
    """A restarted worker waits for its checkpoint. The scheduler tells the tokenizers why."""

    reason: str


class Loaded(Tagged, frozen=True):
    """Precedes `Ready` and `Resumed`. The scheduler passes on one that stands for all ranks."""

    checksum: Count  # Of every byte of the weights that the rank has read.


class Resumed(Tagged, frozen=True):
    """In place of `Arrived` and `Ready`, from a worker that still has its weights and its peers."""

    capacity: Capacity


class Dismissed(Tagged, frozen=True):
    """To such a worker, if one of its peers is new: only new processes can join each other."""

    reason: str


class Remembered(Tagged, frozen=True):
    """A tokenizer that connects again hands back the counts of the last `Status` that it had."""

    run: Count
    counts: Counts


class Dump(Tagged, frozen=True):
    ticket: Count


class Dumped(Tagged, frozen=True):
    ticket: Count
    path: str
    problem: str  # Empty if it was written.
