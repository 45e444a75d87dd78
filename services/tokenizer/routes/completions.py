"""POST /v1/completions"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from aiohttp import web

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.protocol.base import Count
from outrider.protocol.markup import Markup
from outrider.protocol.outputs import Logprob
from outrider.tokenizer.bodies import Json, refuse_unsupported, typed
from outrider.tokenizer.frontend import Frontend, frontend
from outrider.tokenizer.generation import Choice, Piece
from outrider.tokenizer.jobs import Job, Length, Prompt, TopCount, check_choices
from outrider.tokenizer.prompts import IDS_OR_PROMPTS, INLINE_CHARS, split_batch
from outrider.tokenizer.routes import openai
from outrider.tokenizer.shapes import read_shape

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
}


class CompletionFields(openai.OpenAIFields, kw_only=True):
    prompt: str | Annotated[list[Any], IDS_OR_PROMPTS]
    max_tokens: Count | None = None
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True


async def create(request: web.Request) -> web.StreamResponse:
    front = frontend(request)
    fields = typed(body := await openai.read_body(request, UNSUPPORTED), CompletionFields)
    refuse_unsupported(body, {"best_of": (1, fields.n)})
    given = split_batch(fields.prompt) or [fields.prompt]
    check_choices(len(given) * fields.n, "prompt")
    rid = openai.request_id(fields, "cmpl")
    length = Length("max_tokens", fields.max_tokens, 16)
    scored = (fields.echo and fields.logprobs is not None) or fields.prompt_logprobs is not None
    logprobs = fields.scores(fields.logprobs)
    form = await front.forms.of_text(read_shape(body, {}), Markup.none())
    jobs: list[Job] = []
    echoes: list[_Echo] = []
    for value in given:
        tokens = await front.prompts.from_value(value, "prompt", fields.add_special_tokens)
        prompt = Prompt(tokens, "prompt", score_from=1 if scored else len(tokens))
        jobs += front.maker.jobs(rid, prompt, fields, length, logprobs, form)
        echoes += [
            await _echo(front, value, fields.add_special_tokens) if fields.echo else _Echo("", [])
        ] * fields.n
    dialect = _CompletionDialect(front.vocabulary, echoes, fields.logprobs)
    return await openai.reply(request, body, fields, jobs, dialect)


class _Offsets:
    """Where each token's text starts, in characters."""

    def __init__(self, first: int) -> None:
        self.next = first
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, spelling: bytes) -> int:
        start = self.next
        self.next += len(self._utf8.decode(spelling))
        return start


@dataclass(frozen=True, slots=True)
class _Echo:
    text: str
    starts: list[int]  # Of each prompt token in the text.


async def _echo(front: Frontend, given: str | list[int], add_special_tokens: bool) -> _Echo:
    if isinstance(given, str):
        return _Echo(given, await front.prompts.starts(given, add_special_tokens))
    small = len(given) <= INLINE_CHARS
    return await front.prompts.run(small, lambda: _spelt(front.vocabulary, given))


def _spelt(vocabulary: Vocabulary, ids: list[int]) -> _Echo:
    spellings, offsets = [vocabulary.token_bytes(token) for token in ids], _Offsets(0)
    return _Echo(b"".join(spellings).decode(errors="replace"), list(map(offsets.add, spellings)))


class _CompletionDialect:
    reply_object = chunk_object = "text_completion"
    lifts_prompt_logprobs = False

    def __init__(self, vocabulary: Vocabulary, echoes: Sequence[_Echo], top: int | None) -> None:
        """`echoes` has one for each choice. `top` is None for no logprobs."""
        self._top = top
        self._vocabulary = vocabulary
        self._echoes = echoes
        self._offsets = [_Offsets(len(echo.text)) for echo in echoes]

    def opening(self) -> list[Json]:
        return []

    def content(self, choice: Choice, piece: Piece, streamed: bool) -> Json:
        echo = self._echoes[choice.index] if piece.first else _Echo("", [])
        rules, vocabulary = choice.job.rules, self._vocabulary
        if self._top is None:
            return {"text": echo.text + piece.text, "logprobs": None}
        hidden = vocabulary.special_ids if rules.skip_special_tokens else frozenset()
        spellings = (b"" if t in hidden else vocabulary.token_bytes(t) for t in piece.token_ids)
        unscored = choice.job.prompt.tokens[:1].tolist() if echo.starts else []
        prompt = choice.prompt_logprobs if echo.starts else []
        scored, nulls = [*prompt, *piece.logprobs], [None] * len(unscored)
        prompt_starts = echo.starts[: len(unscored) + len(prompt)]  # An abort can cut them short.
        logprobs = {
            "tokens": [*map(self._name, unscored), *(self._name(e.token_id) for e in scored)],
            "token_logprobs": [*nulls, *(entry.logprob for entry in scored)],
            "top_logprobs": [*nulls, *map(self._alternatives, scored)],
            "text_offset": [*prompt_starts, *map(self._offsets[choice.index].add, spellings)],
        }
        return {"text": echo.text + piece.text, "logprobs": logprobs}

    def _alternatives(self, entry: Logprob) -> Json:
        top: Json = {}
        for token_id, logprob in entry.top[: self._top]:
            top.setdefault(self._name(token_id), logprob)
        return top

    def _name(self, token_id: int) -> str:
        """Parts of characters are spelled out, as OpenAI does, so that they stay distinct keys."""
        spelling = self._vocabulary.token_bytes(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
