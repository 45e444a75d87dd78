"""The instant worker, with made-up logprobs. It always picks a request's first biased token."""

import numpy as np
from msgspec.structs import replace

from ops.benchmarks import instant
from outrider.protocol.base import Int32
from outrider.protocol.scores import Scores
from outrider.protocol.steps import Admit, Plan, PromptScores, Result


class ScoringWorker(instant.InstantWorker):
    def __init__(self, group: int, rows: int) -> None:
        super().__init__(group, rows)
        self._admits: dict[int, Admit] = {}
        self._widths, self._biased = np.zeros(rows + 1, np.int32), np.zeros(rows + 1, np.int32)

    def run(self, plan: Plan) -> Result:
        for admit in plan.admit:
            self._admits[admit.slot] = admit
            self._widths[admit.slot] = admit.sampling.top_logprobs + len(admit.steering.scored_ids)
            self._biased[admit.slot] = next(iter(admit.steering.bias_ids), 0)
        result, scored = super().run(plan), []
        for chunk in plan.chunks:
            if chunk.score_width:
                admit, start = self._admits[chunk.slot], chunk.score_start + 1
                ids = admit.tokens[start : start + chunk.score_width]
                scores = self._scores(ids, np.full(len(ids), self._widths[chunk.slot]))
                scored.append(PromptScores(chunk.slot, admit.admission, scores))
        slots = np.repeat(result.slots, result.counts)
        ids = np.where(self._biased[slots], self._biased[slots], result.scores.token_ids)
        scores = self._scores(ids, self._widths[slots])
        return replace(result, scores=scores, prompt_scores=tuple(scored))

    def _scores(self, ids: Int32, widths: Int32) -> Scores:
        tops, random = int(widths.sum()), self._random
        return Scores(
            token_ids=ids,
            logprobs=-random.random(len(ids), np.float32),
            top_counts=widths,
            top_ids=random.integers(*instant.TOKEN_IDS, tops, np.int32),
            top_logprobs=-random.random(tops, np.float32),
        )


if __name__ == "__main__":
    instant.main(ScoringWorker)
