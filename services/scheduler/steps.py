"""A replica's step: a plan for each of its groups, and their results as one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from outrider.protocol.base import Int32, Int64
from outrider.protocol.scores import Scores
from outrider.protocol.steps import Chunk, Plan, Result
from outrider.scheduler.lengths import Stepped
from outrider.scheduler.snapshot import StepSnapshot


@dataclass(frozen=True, slots=True)
class Step:
    """Its rows are the chunks' and then the decode rows, in the table's slots."""

    plans: dict[int, Plan]  # By DP group, as are the results.
    summary: Stepped
    chunks: list[Chunk]
    slots: Int32
    admissions: Int64
    widths: Int32
    results: dict[int, Result] = field(default_factory=dict)

    def snapshot(self) -> StepSnapshot:
        return StepSnapshot(
            plans=self.plans,
            results=self.results,
            chunks=self.chunks,
            slots=self.slots,
            admissions=self.admissions,
            widths=self.widths,
        )

    @staticmethod
    def restore(saved: StepSnapshot) -> "Step":
        header = next(iter(saved.plans.values())).header
        decodes = [len(plan.decodes) for plan in saved.plans.values()]
        summary = Stepped(
            verify_k=header.verify_k,
            draft_k=header.draft_k,
            rows=max(decodes),
            decodes=sum(decodes),
            prefilled=bool(saved.chunks),
        )
        return Step(
            plans=saved.plans,
            summary=summary,
            chunks=saved.chunks,
            slots=saved.slots,
            admissions=saved.admissions,
            widths=saved.widths,
            results=dict(saved.results),
        )


def merged(results: Sequence[Result], first_slots: Sequence[int]) -> Result:
    """With the table's slots, and the slowest group's times."""
    if len(results) == 1:
        return results[0]
    placed = list(zip(results, first_slots, strict=True))
    slots = np.concatenate([result.slots for result in results])
    slots += np.repeat(np.array(first_slots, np.int32), [len(result.slots) for result in results])
    return replace(
        max(results, key=lambda result: result.duration_us),
        slots=slots,
        **{
            name: np.concatenate([getattr(result, name) for result in results])
            for name in ("admissions", "positions", "counts", "drafted", "accepted")
        },
        scores=Scores.join([result.scores for result in results]),
        prompt_scores=tuple(
            replace(s, slot=first + s.slot) for r, first in placed for s in r.prompt_scores
        ),
        errors=tuple(replace(e, slot=first + e.slot) for r, first in placed for e in r.errors),
    )
