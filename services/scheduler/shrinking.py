"""The limits of the epoch that follows a failed step."""

from collections.abc import Sequence
from dataclasses import replace

from outrider.scheduler.limits import Limits
from outrider.scheduler.steps import Step

CAUTIOUS_STEPS = 1000
FEWEST_PROMPT_TOKENS = 16


def after_fault(limits: Limits, flights: Sequence[Step], out_of_memory: bool) -> Limits:
    """Memory that was short once will be short again, so that lesson is kept.

    A step can fail at its launch while the one before it runs, so the largest is taken for it.
    """
    if not flights:
        return limits
    if not out_of_memory:
        return replace(limits, cautious_steps=CAUTIOUS_STEPS)
    plans = [plan for step in flights for plan in step.plans.values()]
    tokens = max(sum(chunk.width for chunk in plan.chunks) for plan in plans)
    rows = max(len(plan.decodes) + len(plan.chunks) for plan in plans)
    if tokens // 2 >= FEWEST_PROMPT_TOKENS:
        return replace(limits, chunk_tokens=tokens // 2)
    return replace(limits, max_running=rows // 2) if rows > 1 else limits
