"""The periodic log lines, in the words that scripts written for SGLang parse."""

from dataclasses import dataclass

import structlog

from outrider.protocol.control import GroupStatus
from outrider.protocol.steps import Plan, Result
from outrider.scheduler.groups import Group
from outrider.scheduler.limits import Limits

log = structlog.get_logger()


@dataclass(slots=True)
class Acceptance:
    rows: int = 0  # Of decode steps.
    drafted: int = 0
    accepted: int = 0

    def add(self, rows: int, drafted: int, accepted: int) -> None:
        self.rows += rows
        self.drafted += drafted
        self.accepted += accepted

    @property
    def length(self) -> float:
        return 1 + self.accepted / max(1, self.rows)

    def __str__(self) -> str:
        rate = self.accepted / max(1, self.drafted)
        return f"accept len: {self.length:.2f}, accept rate: {rate:.2f}"


class Statistics:
    """Of one DP group."""

    def __init__(self, group: Group, limits: Limits, interval_steps: int) -> None:
        self._group = group
        self._limits = limits
        self._log = log.bind(dp_rank=group.number) if limits.groups * limits.replicas > 1 else log
        self._tokens_per_s = 0.0
        self._interval_steps = interval_steps
        self._steps = self._tokens = 0
        self._seconds = 0.0
        self._recent, self._ever = Acceptance(), Acceptance()

    def count(self, plan: Plan, result: Result, seconds: float) -> None:
        """`seconds` is the wall time that the step added, so idle time lowers no throughput."""
        if not plan.chunks and not len(plan.decodes):
            return
        self._tokens += len(result.scores.token_ids)
        counts = (result.drafted.sum(), result.accepted.sum()) if plan.header.verify_k else (0, 0)
        for acceptance in (self._recent, self._ever):
            acceptance.add(len(plan.decodes), *map(int, counts))
        self._seconds += seconds
        if plan.chunks:
            self._log.info(
                f"Prefill batch, #new-seq: {len(plan.admit)}, "
                f"#new-token: {sum(chunk.width for chunk in plan.chunks)}, "
                f"#cached-token: {sum(admit.cached for admit in plan.admit)}, {self._load()}"
            )
        self._steps += bool(len(plan.decodes))
        if self._steps >= self._interval_steps:
            self._tokens_per_s = self._tokens / self._seconds
            speed = f"gen throughput (token/s): {self._tokens_per_s:.2f}"
            if self._limits.speculation.most:
                speed = f"{self._recent}, {speed}"
            self._log.info(f"Decode batch, {speed}, {self._load()}")
            self._recent = Acceptance()
            self._steps = self._tokens = 0
            self._seconds = 0.0

    def status(self) -> GroupStatus:
        group = self._group
        queue = len(group.rows), len(group.waiting), group.preemptions
        kv = tuple(pool.counts() for pool in group.pools)
        return GroupStatus(kv, *queue, self._tokens_per_s, self._ever.length)

    def _load(self) -> str:
        group, pool = self._group, self._group.pools[0]
        used = pool.total - pool.available
        return (
            f"#running-req: {len(group.rows)}, #token: {used * self._limits.page_size}, "
            f"token usage: {used / pool.total:.2f}, #queue-req: {len(group.waiting)}"
        )
