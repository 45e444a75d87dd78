"""What OpenAI's chat and completion routes have in common."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol, TypeVar

from aiohttp import web
from msgspec import Struct

from outrider.checkpoint.files import without_nulls
from outrider.protocol.outputs import (
    Aborted,
    ReachedLength,
    Running,
    State,
    StoppedByString,
    StoppedByToken,
)
from outrider.tokenizer.bodies import (
    Json,
    event_stream,
    json_reply,
    read_object,
    refuse_unsupported,
    typed,
)
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.generation import Choice, Generation, Piece, render
from outrider.tokenizer.jobs import CacheSalt, Job, RequestId, SamplingFields
from outrider.tokenizer.observing.observer import VISIT

# Fields that we lack, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logit_bias": ({},),
    "min_tokens": (0,),
    "response_format": ({}, {"type": "text"}),
    "structured_outputs": ({},),
    "regex": (),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "truncate_prompt_tokens": (),
    "ebnf": (),
    "json_schema": (),
    "stop_regex": ([],),
    "prompt_logprobs": (),
    "priority": (0,),
    "use_beam_search": (False,),
    "bootstrap_room": (),
    "kv_transfer_params": ({},),
    "lora_path": (),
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
    stream_options: StreamOptions = StreamOptions()
    rid: RequestId | None = None
    cache_salt: CacheSalt = ""
    return_token_ids: bool = False
    routed_dp_rank: int | None = None
    data_parallel_rank: int | None = None


class Dialect(Protocol):
    reply_object: str
    chunk_object: str

    def opening(self) -> list[Json]:
        """The chunks' own fields that each choice's stream starts with."""

    def content(self, choice: Choice, piece: Piece, streamed: bool) -> Json: ...


Fields = TypeVar("Fields", bound=OpenAIFields)


async def read_fields(
    request: web.Request, kind: type[Fields], unsupported: dict[str, tuple[Any, ...]]
) -> Fields:
    if request.content_type != "application/json":
        raise ApiError(400, "the Content-Type header must be application/json")
    body = refuse_unsupported(await read_object(request), UNSUPPORTED | unsupported)
    if isinstance(options := body.get("stream_options"), dict):
        body["stream_options"] = without_nulls(options)
    return typed(body, kind)


def request_id(fields: OpenAIFields, prefix: str) -> str:
    return fields.rid or f"{prefix}-{uuid.uuid4().hex}"


async def reply(
    request: web.Request, fields: OpenAIFields, jobs: Sequence[Job], dialect: Dialect
) -> web.StreamResponse:
    front = frontend(request)
    head = {
        "id": jobs[0].rid,
        "object": dialect.chunk_object if fields.stream else dialect.reply_object,
        "created": int(time.time()),
        "model": front.settings.served_model_name,
    }
    with front.engine.generate(jobs, fields, request[VISIT]) as generation:
        if fields.stream:
            return await event_stream(request, _chunks(generation, fields, dialect, head))
        choices = await generation.finished()
    entries = await render(choices, lambda c: _entry(c, c.whole(), fields, dialect))
    return json_reply({**head, "choices": entries, "usage": _usage(choices, fields.n)})


async def _chunks(
    generation: Generation, fields: OpenAIFields, dialect: Dialect, head: Json
) -> AsyncIterator[Json]:
    options = fields.stream_options

    def chunk(entry: Json) -> Json:
        usage = _usage(generation.choices, fields.n) if options.continuous_usage_stats else None
        return {**head, "choices": [entry], "usage": usage}

    async for choice in generation.changes():
        piece = choice.take_new()
        entry = _entry(choice, piece, fields, dialect)  # Before any wait, during which it may end.
        for opening in dialect.opening() if piece.first else ():
            yield chunk({"index": choice.index, **opening, "finish_reason": None})
        yield chunk(entry)
    if options.include_usage:
        yield {**head, "choices": [], "usage": _usage(generation.choices, fields.n)}


def _entry(choice: Choice, piece: Piece, fields: OpenAIFields, dialect: Dialect) -> Json:
    entry = {
        "index": choice.index,
        **dialect.content(choice, piece, fields.stream),
        "finish_reason": _FINISH_REASONS[type(choice.state)],
        "matched_stop": matched_stop(choice.state),
    }
    if fields.return_draft_marks:
        entry["draft_marks"] = piece.draft_marks
    if fields.return_token_ids:
        entry["token_ids"] = piece.token_ids
        if piece.first:
            entry["prompt_token_ids"] = choice.job.prompt.tokens.tolist()
    return entry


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
    cached = sum(choice.usage.cached_tokens for choice in choices[::n])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
