"""The periodic log lines, in the words that scripts written for SGLang parse."""

from dataclasses import dataclass

import structlog

from outrider.protocol.steps import Plan, Result
from outrider.scheduler.core import Core

log = structlog.get_logger()


@dataclass(slots=True)
class Acceptance:
    rows: int = 0  # Of decode steps.
    drafted: int = 0
    accepted: int = 0

    def add(self, plan: Plan, result: Result) -> None:
        self.rows += len(plan.decodes)
        if plan.header.verify_k:
            self.drafted += int(result.drafted.sum())
            self.accepted += int(result.accepted.sum())

    @property
    def length(self) -> float:
        return 1 + self.accepted / max(1, self.rows)

    def __str__(self) -> str:
        rate = self.accepted / max(1, self.drafted)
        return f"accept len: {self.length:.2f}, accept rate: {rate:.2f}"


class Statistics:
    def __init__(self, interval_steps: int) -> None:
        self.tokens_per_s = 0.0
        self._interval_steps = interval_steps
        self._steps = self._tokens = 0
        self._seconds = 0.0
        self._recent, self.ever = Acceptance(), Acceptance()

    def count(self, core: Core, plan: Plan, result: Result, seconds: float) -> None:
        """`seconds` is the wall time that the step added, so idle time lowers no throughput."""
        self._tokens += len(result.scores.token_ids)
        self._recent.add(plan, result)
        self.ever.add(plan, result)
        self._seconds += seconds
        if plan.chunks:
            log.info(
                f"Prefill batch, #new-seq: {len(plan.admit)}, "
                f"#new-token: {sum(chunk.width for chunk in plan.chunks)}, "
                f"#cached-token: {sum(admit.cached for admit in plan.admit)}, {_load(core)}"
            )
        self._steps += bool(len(plan.decodes))
        if self._steps >= self._interval_steps:
            self.tokens_per_s = self._tokens / self._seconds
            speed = f"gen throughput (token/s): {self.tokens_per_s:.2f}"
            if core.limits.speculation.most:
                speed = f"{self._recent}, {speed}"
            log.info(f"Decode batch, {speed}, {_load(core)}")
            self._recent = Acceptance()
            self._steps = self._tokens = 0
            self._seconds = 0.0


def _load(core: Core) -> str:
    pool = core.memory.pool
    used = pool.total - pool.available
    return (
        f"#running-req: {len(core.table.rows)}, #token: {used * core.limits.page_size}, "
        f"token usage: {used / pool.total:.2f}, #queue-req: {len(core.waiting)}"
    )
