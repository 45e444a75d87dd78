"""Profiling the steps. The scheduler passes an order to every rank, and each answer back."""

from outrider.protocol.base import Count, Positive, Tagged


class StartProfile(Tagged, frozen=True):
    ticket: Count
    origin: Count  # Rank of the tokenizer that asks.
    name: str  # Starts each file's name.
    folder: str  # Within the worker's profile folder, or relative to it.
    steps: Positive  # After which it stops by itself.
    activities: tuple[str, ...]
    with_stack: bool
    record_shapes: bool


class StopProfile(Tagged, frozen=True):
    ticket: Count
    origin: Count


class Profiled(Tagged, frozen=True):
    ticket: Count
    origin: Count
    rank: Count
    ok: bool
    text: str  # The trace's path, or why the order was not carried out.
