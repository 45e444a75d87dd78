"""The periodic log lines, in the words that scripts written for SGLang parse."""

import structlog

from outrider.protocol.steps import Plan
from outrider.scheduler.core import Core

log = structlog.get_logger()


class Statistics:
    def __init__(self, interval_steps: int) -> None:
        self.tokens_per_s = 0.0
        self._interval_steps = interval_steps
        self._steps = self._tokens = 0
        self._seconds = 0.0

    def count(self, core: Core, plan: Plan, tokens: int, seconds: float) -> None:
        """`seconds` is the wall time that the step added, so idle time lowers no throughput."""
        self._tokens += tokens
        self._seconds += seconds
        if plan.chunks:
            log.info(
                f"Prefill batch, #new-seq: {len(plan.admit)}, "
                f"#new-token: {sum(chunk.width for chunk in plan.chunks)}, "
                f"#cached-token: {sum(admit.computed for admit in plan.admit)}, {_load(core)}"
            )
        self._steps += bool(len(plan.decodes))
        if self._steps >= self._interval_steps:
            self.tokens_per_s = self._tokens / self._seconds
            log.info(
                f"Decode batch, gen throughput (token/s): {self.tokens_per_s:.2f}, {_load(core)}"
            )
            self._steps = self._tokens = 0
            self._seconds = 0.0


def _load(core: Core) -> str:
    pool = core.memory.pool
    used = pool.total - pool.available
    return (
        f"#running-req: {len(core.table.rows)}, #token: {used * core.limits.page_size}, "
        f"token usage: {used / pool.total:.2f}, #queue-req: {len(core.waiting)}"
    )
