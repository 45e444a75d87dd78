"""From `Tokens` to `Text`, without I/O."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.detokenizer.output import Output
from outrider.protocol.outputs import (
    Admitted,
    Closed,
    Delta,
    Logprob,
    Notice,
    Opened,
    PromptScored,
    StoppedByString,
    Text,
    Tokens,
)
from outrider.protocol.requests import Stop
from outrider.protocol.scores import Scores

LOWEST_LOGPROB = -9999.0  # What OpenAI reports for an impossible token; JSON has no infinity.


@dataclass(frozen=True, slots=True)
class Replies:
    stops: list[Stop]
    texts: dict[int, Text]  # By tokenizer rank.


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, stream_interval: int) -> None:
        self.outputs: dict[int, Output] = {}
        self._vocabulary = vocabulary
        self._stream_interval = stream_interval

    def handle(self, tokens: Tokens) -> Replies:
        """Anything for a request that has finished here is late, and dropped."""
        for notice in tokens.notices:
            self._note(notice)
        self._add_rows(tokens)
        stops: list[Stop] = []
        deltas: defaultdict[int, list[Delta]] = defaultdict(list)
        for key in [*(notice.key for notice in tokens.notices), *tokens.keys.tolist()]:
            output = self.outputs.get(key)
            if output is None or (output.running and output.unsent_tokens < self._stream_interval):
                continue
            deltas[output.origin].append(output.take())
            if not output.running:
                del self.outputs[key]
            if isinstance(output.state, StoppedByString):  # The scheduler sees other ends itself.
                stops.append(Stop(key))
        return Replies(stops, {rank: Text(tuple(some)) for rank, some in deltas.items()})

    def _note(self, notice: Notice) -> None:
        if isinstance(notice, Opened):
            self.outputs[notice.key] = Output(notice, self._vocabulary)
        elif output := self.outputs.get(notice.key):
            match notice:
                case Admitted():
                    output.admitted = notice
                case PromptScored():
                    output.add_prompt_logprobs(_logprobs(notice.scores))
                case Closed():
                    output.end(notice.state)

    def _add_rows(self, tokens: Tokens) -> None:
        outputs = [self.outputs.get(key) for key in tokens.keys.tolist()]
        wanted = any(output and output.rules.logprobs for output in outputs)
        logprobs = _logprobs(tokens.scores) if wanted else []
        token_ids = tokens.scores.token_ids.tolist()
        columns = tokens.counts.tolist(), tokens.drafted.tolist(), tokens.accepted.tolist()
        end = 0
        for output, count, drafted, accepted in zip(outputs, *columns, strict=True):
            start, end = end, end + count
            if output:
                output.steps += 1
                output.drafted += drafted
                output.accepted += accepted
                for i in range(start, end):
                    output.add(token_ids[i], logprobs[i : i + 1] if output.rules.logprobs else ())


def _logprobs(scores: Scores) -> list[Logprob]:
    values = scores.top_logprobs.clip(min=LOWEST_LOGPROB)
    tops = zip(scores.top_ids.tolist(), values.tolist(), strict=True)
    columns = scores.token_ids.tolist(), scores.logprobs.tolist(), scores.top_counts.tolist()
    return [
        Logprob(token_id, logprob, tuple(islice(tops, count)))
        for token_id, logprob, count in zip(*columns, strict=True)
    ]
