"""POST /v1/completions"""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.protocol.base import Count
from outrider.protocol.outputs import Logprob
from outrider.tokenizer.bodies import Json
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.generation import Choice, Piece
from outrider.tokenizer.jobs import Job, Length, Prompt, TopCount, check_choices
from outrider.tokenizer.prompts import split_batch
from outrider.tokenizer.routes import openai

UNSUPPORTED: dict[str, tuple[Any, ...]] = {"suffix": ("",), "best_of": (1,)}


class CompletionFields(openai.OpenAIFields, kw_only=True):
    prompt: str | list[Any]
    max_tokens: Count | None = None
    logprobs: TopCount | None = None
    echo: bool = False


async def create(request: web.Request) -> web.StreamResponse:
    front = frontend(request)
    fields = await openai.read_fields(request, CompletionFields, UNSUPPORTED)
    given = split_batch(fields.prompt) or [fields.prompt]
    check_choices(len(given) * fields.n, "prompt")
    rid = openai.request_id(fields, "cmpl")
    length = Length("max_tokens", fields.max_tokens, 16)
    scored = fields.echo and fields.logprobs is not None
    jobs: list[Job] = []
    for value in given:
        tokens = await front.prompts.from_value(value, "prompt")
        prompt = Prompt(tokens, "prompt", score_from=1 if scored else len(tokens))
        jobs += front.maker.jobs(rid, prompt, fields, length, fields.logprobs, fields.cache_salt)
    dialect = _CompletionDialect(front.vocabulary, fields, given)
    return await openai.reply(request, fields, jobs, dialect)


class _Offsets:
    """Where each token's text starts, in characters."""

    def __init__(self) -> None:
        self.next = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, spelling: bytes) -> int:
        start = self.next
        self.next += len(self._utf8.decode(spelling))
        return start


class _CompletionDialect:
    reply_object = chunk_object = "text_completion"

    def __init__(
        self, vocabulary: Vocabulary, fields: CompletionFields, prompts: Sequence[Any]
    ) -> None:
        self._vocabulary = vocabulary
        self._fields = fields
        self._prompts = prompts
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def opening(self) -> list[Json]:
        return []

    def content(self, choice: Choice, piece: Piece, streamed: bool) -> Json:
        echoes = self._fields.echo and piece.first
        echo = self._prompt_text(choice) if echoes else ""
        if not choice.job.rules.logprobs:
            return {"text": echo + piece.text, "logprobs": None}
        vocabulary, offsets = self._vocabulary, self._offsets[choice.index]
        entries: list[tuple[str, float | None, Json | None, int]] = []

        def add(scored: Sequence[Logprob], hidden: frozenset[int]) -> None:
            for entry in scored:
                spelling = (
                    b"" if entry.token_id in hidden else vocabulary.token_bytes(entry.token_id)
                )
                top: Json = {}
                for token_id, logprob in entry.top:
                    top.setdefault(self._name(token_id), logprob)
                entries.append(
                    (self._name(entry.token_id), entry.logprob, top, offsets.add(spelling))
                )

        if echoes:
            first = int(choice.job.prompt.tokens[0])
            entries.append(
                (self._name(first), None, None, offsets.add(vocabulary.token_bytes(first)))
            )
            add(choice.prompt_logprobs, hidden=frozenset())
            offsets.next = len(echo)
        add(
            piece.logprobs,
            vocabulary.special_ids if self._fields.skip_special_tokens else frozenset(),
        )
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        logprobs = {name: [entry[i] for entry in entries] for i, name in enumerate(names)}
        return {"text": echo + piece.text, "logprobs": logprobs}

    def _prompt_text(self, choice: Choice) -> str:
        given = self._prompts[choice.index // self._fields.n]
        if isinstance(given, str):
            return given
        return b"".join(map(self._vocabulary.token_bytes, given)).decode(errors="replace")

    def _name(self, token_id: int) -> str:
        """Parts of characters are spelled out, as OpenAI does, so that they stay distinct keys."""
        spelling = self._vocabulary.token_bytes(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
