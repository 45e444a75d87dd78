"""A DP group's work: its totals, its recent rates, and log lines in the words that SGLang has."""

from collections import deque

import numpy as np
import structlog

from outrider.protocol.status import GroupStatus, Rates, Work
from outrider.protocol.steps import Plan, Result
from outrider.scheduler.core import Core
from outrider.scheduler.groups import Group

RECENT_BEATS = 5

log = structlog.get_logger()


class _Ratio:
    """Of two growing totals, over the last few beats in which the second grew."""

    def __init__(self) -> None:
        self._marks = deque([(0.0, 0.0)], RECENT_BEATS + 1)

    def mark(self, part: float, whole: float) -> None:
        if whole > self._marks[-1][1]:
            self._marks.append((part, whole))

    def until(self, part: float, whole: float) -> float:
        first_part, first_whole = self._marks[0]
        return (part - first_part) / (whole - first_whole) if whole > first_whole else 0.0


class Statistics:
    def __init__(self, core: Core, dp_group: int, interval_steps: int) -> None:
        self._core, self._dp_group = core, dp_group
        self._limits = limits = core.limits
        self._log = log.bind(dp_rank=dp_group) if limits.groups * limits.replicas > 1 else log
        self._steps = self._prefilled = self._cached = self._sampled = self._rows = 0
        self._seconds = 0.0
        # How many rows had each number of drafts verified, and each number accepted.
        self._drafted, self._accepted = np.zeros((2, limits.speculation.most + 1), np.int64)
        self._ratios = [_Ratio() for _ in Rates.__struct_fields__]
        self._interval_steps = self._steps_to_log = interval_steps
        self._logged, self._logged_tokens_per_s = self._work(), 0.0

    @property
    def _group(self) -> Group:
        """Each epoch of its replica has a new one, and the totals run on."""
        return self._core.groups[self._dp_group]

    def count(self, plan: Plan, result: Result, seconds: float) -> None:
        """`seconds` is the wall time that the step added, so idle time lowers no throughput."""
        if not plan.chunks and not len(plan.decodes):
            return
        self._steps += 1
        self._seconds += seconds
        self._sampled += len(result.scores.token_ids)
        self._rows += len(plan.decodes)
        if plan.header.verify_k:
            self._drafted += np.bincount(result.drafted, minlength=len(self._drafted))
            self._accepted += np.bincount(result.accepted, minlength=len(self._accepted))
        if plan.chunks:
            self._count_prefills(plan)
        self._steps_to_log -= bool(len(plan.decodes))
        if not self._steps_to_log:
            self._steps_to_log = self._interval_steps
            self._log_decodes()

    def beat(self, uptime_s: float) -> None:
        for ratio, totals in zip(self._ratios, _totals(self._work(), uptime_s), strict=True):
            ratio.mark(*totals)

    def status(self, uptime_s: float) -> GroupStatus:
        group, work = self._group, self._work()
        pairs = zip(self._ratios, _totals(work, uptime_s), strict=True)
        rates = Rates(*(ratio.until(*totals) for ratio, totals in pairs))
        kv = tuple(pool.counts() for pool in group.pools)
        queue = (
            len(group.rows),
            len(group.waiting),
            group.waiting.tokens,
            len(group.receptions.open),
        )
        return GroupStatus(kv, *queue, self._logged_tokens_per_s, work, rates)

    def _work(self) -> Work:
        drafted, accepted = (
            tuple(rows[:0:-1].cumsum()[::-1].tolist()) for rows in (self._drafted, self._accepted)
        )
        tokens = self._prefilled, self._cached, self._sampled
        rows = self._rows, self._group.preemptions
        return Work(self._steps, self._seconds, *tokens, *rows, drafted, accepted)

    def _count_prefills(self, plan: Plan) -> None:
        new = sum(chunk.width for chunk in plan.chunks)
        cached = sum(admit.cached - admit.transferred for admit in plan.admit)
        self._prefilled += new
        self._cached += cached
        self._log.info(
            f"Prefill batch, #new-seq: {len(plan.admit)}, #new-token: {new}, "
            f"#cached-token: {cached}, {self._load()}"
        )

    def _log_decodes(self) -> None:
        then, now = self._logged, self._work()
        tokens_per_s = (now.sampled_tokens - then.sampled_tokens) / (now.step_s - then.step_s)
        self._logged, self._logged_tokens_per_s = now, tokens_per_s
        speed = f"gen throughput (token/s): {tokens_per_s:.2f}"
        if self._limits.speculation.most:
            accepted = sum(now.accepted) - sum(then.accepted)
            length = 1 + accepted / (now.decode_rows - then.decode_rows)
            rate = accepted / max(1, sum(now.drafted) - sum(then.drafted))
            speed = f"accept len: {length:.2f}, accept rate: {rate:.2f}, {speed}"
        self._log.info(f"Decode batch, {speed}, {self._load()}")

    def _load(self) -> str:
        group, pool = self._group, self._group.pools[0]
        used = pool.total - pool.available
        return (
            f"#running-req: {len(group.rows)}, #token: {used * self._limits.page_size}, "
            f"token usage: {used / pool.total:.2f}, #queue-req: {len(group.waiting)}"
        )


def _totals(work: Work, uptime_s: float) -> list[tuple[float, float]]:
    """The two totals behind each of the `Rates`."""
    accepted = sum(work.accepted)
    return [
        (work.sampled_tokens, uptime_s),
        (work.cached_tokens, work.cached_tokens + work.prefilled_tokens),
        (work.decode_rows + accepted, work.decode_rows),
        (accepted, sum(work.drafted)),
    ]
