"""What OpenAI's chat and completion routes have in common."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Protocol

from aiohttp import web
from msgspec import Struct

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.protocol.outputs import (
    Aborted,
    Logprob,
    ReachedLength,
    Running,
    State,
    StoppedByString,
    StoppedByToken,
)
from outrider.tokenizer.bodies import Json, read_declared, refuse_unsupported, shaped_like, typed
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.generation import Choice, Generation, Piece, render
from outrider.tokenizer.jobs import Job, Logprobs, RequestId, SamplingFields, TopCount
from outrider.tokenizer.observing.observer import VISIT
from outrider.tokenizer.replies import event_stream, json_reply

# Fields that we lack, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "bootstrap_room": (),
    "kv_transfer_params": ({},),
    "lora_path": (),
    "custom_logit_processor": (),
    "logits_processors": ([],),
    "return_hidden_states": (False,),
}
_FINISH_REASONS = {
    Running: None,
    StoppedByToken: "stop",
    StoppedByString: "stop",
    ReachedLength: "length",
    Aborted: "abort",
}


class StreamOptions(Struct, frozen=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIFields(SamplingFields, kw_only=True):
    model: str = ""  # Any name is served, as SGLang does.
    stream: bool = False
    stream_options: Annotated[Json, shaped_like(StreamOptions)] = {}  # noqa: RUF012
    rid: RequestId | None = None
    return_token_ids: bool = False
    prompt_logprobs: TopCount | None = None

    def scores(self, top: int | None) -> Logprobs:
        """`top` is None if the output's are not wanted."""
        counts = [count for count in (top, self.prompt_logprobs) if count is not None]
        return Logprobs(bool(counts), max(counts, default=0))


class Dialect(Protocol):
    reply_object: str
    chunk_object: str
    lifts_prompt_logprobs: bool  # A whole reply has them beside its choices too.

    def opening(self) -> list[Json]:
        """The chunks' own fields that each choice's stream starts with."""

    def content(self, choice: Choice, piece: Piece, streamed: bool) -> Json: ...


async def read_body(request: web.Request, unsupported: dict[str, tuple[Any, ...]]) -> Json:
    return refuse_unsupported(await read_declared(request), UNSUPPORTED | unsupported)


def request_id(fields: OpenAIFields, prefix: str) -> str:
    return fields.rid or f"{prefix}-{uuid.uuid4().hex}"


async def reply(
    request: web.Request, body: Json, fields: OpenAIFields, jobs: Sequence[Job], dialect: Dialect
) -> web.StreamResponse:
    front = frontend(request)
    options = typed(fields.stream_options, StreamOptions, "stream_options")
    head = {
        "id": jobs[0].rid,
        "object": dialect.chunk_object if fields.stream else dialect.reply_object,
        "created": int(time.time()),
        "model": front.settings.served_model_name,
    }
    writer = _Writer(front.vocabulary, fields, dialect)
    with front.engine.generate(
        jobs, front.shares.read(request, body), request[VISIT]
    ) as generation:
        if fields.stream:
            return await event_stream(request, writer.chunks(generation, head, options))
        choices = await generation.finished()
    entries = await render(choices, lambda choice: writer.entry(choice, choice.whole()))
    whole = {**head, "choices": entries, "usage": _usage(choices, fields.n)}
    if fields.prompt_logprobs is not None and dialect.lifts_prompt_logprobs:
        whole["prompt_logprobs"] = (await render(choices[:1], writer.prompt_logprobs))[0]
    return json_reply(whole)


class _Writer:
    def __init__(self, vocabulary: Vocabulary, fields: OpenAIFields, dialect: Dialect) -> None:
        self._vocabulary = vocabulary
        self._fields = fields
        self._dialect = dialect

    async def chunks(
        self, generation: Generation, head: Json, options: StreamOptions
    ) -> AsyncIterator[Json]:
        choices, n = generation.choices, self._fields.n

        def chunk(entry: Json) -> Json:
            usage = _usage(choices, n) if options.continuous_usage_stats else None
            return {**head, "choices": [entry], "usage": usage}

        async for choice in generation.changes():
            piece = choice.take_new()
            entry = self.entry(choice, piece)  # Before any wait, during which it may end.
            for opening in self._dialect.opening() if piece.first else ():
                yield chunk({"index": choice.index, **opening, "finish_reason": None})
            yield chunk(entry)
        if options.include_usage:
            yield {**head, "choices": [], "usage": _usage(choices, n)}

    def entry(self, choice: Choice, piece: Piece) -> Json:
        fields, reason = self._fields, _FINISH_REASONS[type(choice.state)]
        entry = {
            "index": choice.index,
            **self._dialect.content(choice, piece, fields.stream),
            "finish_reason": "tool_calls" if choice.calls and reason == "stop" else reason,
            "matched_stop": (stop := matched_stop(choice.state)),
        }
        if reason:
            entry["stop_reason"] = stop  # vLLM's name.
        if fields.return_draft_marks:
            entry["draft_marks"] = piece.draft_marks
        if fields.return_token_ids:
            entry["token_ids"] = piece.token_ids
            if piece.first:
                entry["prompt_token_ids"] = choice.job.prompt.tokens.tolist()
        if fields.prompt_logprobs is not None and piece.first:
            entry["prompt_logprobs"] = self.prompt_logprobs(choice)
        return entry

    def prompt_logprobs(self, choice: Choice) -> list[Json | None]:
        return [None, *map(self._ranked, choice.prompt_logprobs)]

    def _ranked(self, entry: Logprob) -> Json:
        """As vLLM has them. A token outside the best has no rank."""
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(entry.top, 1)}
        shown = (entry.token_id, entry.logprob), *entry.top[: self._fields.prompt_logprobs]
        return {
            str(token_id): {
                "logprob": logprob,
                "rank": ranks.get(token_id),
                "decoded_token": self._vocabulary.token_text(token_id),
            }
            for token_id, logprob in shown
        }


def matched_stop(state: State) -> int | str | None:
    match state:
        case StoppedByToken(token_id):
            return token_id
        case StoppedByString(text):
            return text
        case _:
            return None


def _usage(choices: Sequence[Choice], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt = sum(len(choice.job.prompt.tokens) for choice in choices[::n])
    completion = sum(choice.usage.completion_tokens for choice in choices)
    reasoning = sum(choice.usage.reasoning_tokens for choice in choices)
    cached = sum(choice.usage.cached_tokens for choice in choices[::n])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        "reasoning_tokens": reasoning,
    }
