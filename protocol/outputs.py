"""A request's way back: `Tokens` to the detokenizer, then `Text` to the tokenizer."""

import numpy as np

from outrider.protocol.base import (
    Count,
    Int32,
    Int64,
    Record,
    Tagged,
    TraceContext,
    check_columns,
    total,
)
from outrider.protocol.requests import Delivered, OutputRules
from outrider.protocol.scores import Scores


class Running(Tagged, frozen=True):
    pass


class StoppedByToken(Tagged, frozen=True):
    token_id: Count


class StoppedByString(Tagged, frozen=True):
    text: str


class ReachedLength(Tagged, frozen=True):
    pass


class Aborted(Tagged, frozen=True):
    pass


class Failed(Tagged, frozen=True):
    message: str


State = Running | StoppedByToken | StoppedByString | ReachedLength | Aborted | Failed


class Opened(Tagged, frozen=True):
    key: Count
    origin: Count
    rules: OutputRules
    delivered: Delivered
    trace: TraceContext


class Admitted(Tagged, frozen=True):
    key: Count
    dp_group: Count
    cached_tokens: Count  # Prompt tokens found in the prefix cache when it was first admitted.
    preemptions: Count


class PromptScored(Tagged, frozen=True):
    key: Count
    scores: Scores


class Closed(Tagged, frozen=True):
    """The scheduler ended the request for a reason that its tokens do not show."""

    key: Count
    state: Aborted | Failed


Notice = Opened | Admitted | PromptScored | Closed


class Tokens(Tagged, frozen=True):
    """The notices happened first, in order; then each row got a run of `counts` new tokens."""

    notices: tuple[Notice, ...]
    keys: Int64
    counts: Int32
    drafted: Int32
    accepted: Int32
    scores: Scores

    def __post_init__(self) -> None:
        rows = len(self.keys)
        check_columns(rows, np.int64, keys=self.keys)
        check_columns(
            rows, np.int32, counts=self.counts, drafted=self.drafted, accepted=self.accepted
        )
        check_columns(total(self.counts), np.int32, token_ids=self.scores.token_ids)


class Logprob(Record, frozen=True):
    token_id: Count
    logprob: float
    top: tuple[tuple[Count, float], ...]  # The likeliest tokens, best first.


class Usage(Record, frozen=True):
    """Totals so far."""

    completion_tokens: Count
    cached_tokens: Count
    preemptions: Count
    dp_group: Count
    decode_steps: Count
    drafted: Count
    accepted: Count


class Delta(Record, frozen=True):
    key: Count
    text: str
    token_ids: tuple[Count, ...]
    logprobs: tuple[Logprob, ...]  # Empty unless the rules ask for them.
    prompt_logprobs: tuple[Logprob, ...]
    usage: Usage
    state: State


class Text(Tagged, frozen=True):
    deltas: tuple[Delta, ...]
