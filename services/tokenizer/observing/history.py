"""The last minutes, second by second, so that the dashboard has charts as soon as it opens."""

import time
from collections import deque

import numpy as np
from msgspec import Struct

from outrider.protocol.status import Status
from outrider.tokenizer.observing.metrics import token_usage
from outrider.tokenizer.observing.tallies import FIRST_TOKEN, INTER_TOKEN, Histogram

POINTS = 300


class Point(Struct, frozen=True):
    """Since the point before. A mean is None where there was nothing to average."""

    time: float
    output_per_s: float
    input_per_s: float
    first_token_s: float | None
    inter_token_s: float | None
    accept_length: float | None
    kv_used: float
    kv_cached: float
    running: int
    waiting: int


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=POINTS)
        self._last: list[tuple[float, Status]] = []

    def add(self, status: Status) -> None:
        now = time.monotonic()
        comparable = [(then, old) for then, old in self._last if old.run == status.run]
        self.points += [_point(old, status, now - then) for then, old in comparable]
        self._last = [(now, status)]


def _point(old: Status, new: Status, seconds: float) -> Point:
    def growth(name: str) -> float:
        then, now = ([getattr(g.work, name) for g in status.dp_groups] for status in (old, new))
        return float(np.sum(now) - np.sum(then))

    def mean(histogram: Histogram) -> float | None:
        then, now = (status.counts.get(histogram.name, [0.0]) for status in (old, new))
        count = sum(now[:-1]) - sum(then[:-1])
        return (now[-1] - then[-1]) / count if count else None

    groups, rows = new.dp_groups, growth("decode_rows")
    return Point(
        time=time.time(),
        output_per_s=growth("sampled_tokens") / seconds,
        input_per_s=growth("prefilled_tokens") / seconds,
        first_token_s=mean(FIRST_TOKEN),
        inter_token_s=mean(INTER_TOKEN),
        accept_length=1 + growth("accepted") / rows if rows else None,
        kv_used=sum(map(token_usage, groups)) / len(groups),
        kv_cached=sum(g.kv[0].cached_pages / g.kv[0].total_pages for g in groups) / len(groups),
        running=sum(group.running for group in groups),
        waiting=sum(group.waiting for group in groups),
    )
