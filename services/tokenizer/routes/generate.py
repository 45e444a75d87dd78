"""POST /generate, SGLang's own dialect."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from functools import cache
from typing import Annotated, Any, TypeVar

from aiohttp import web
from msgspec import Meta, Raw, Struct, json

from outrider.protocol.base import Count, Int32
from outrider.protocol.outputs import Aborted, Logprob, ReachedLength, Running, Usage
from outrider.protocol.steering import MAX_SCORED_IDS
from outrider.tokenizer.bodies import Json, read_object, refuse_unsupported, shaped_like, typed
from outrider.tokenizer.errors import invalid
from outrider.tokenizer.frontend import Frontend, frontend
from outrider.tokenizer.generation import Choice, Generation, Piece, render
from outrider.tokenizer.jobs import (
    Form,
    Job,
    Length,
    Logprobs,
    Prompt,
    RequestId,
    SamplingFields,
    TopCount,
    check_choices,
)
from outrider.tokenizer.observing.observer import VISIT
from outrider.tokenizer.prompts import IDS_OR_LISTS, split_batch
from outrider.tokenizer.replies import event_stream, json_reply
from outrider.tokenizer.routes.openai import matched_stop
from outrider.tokenizer.shapes import read_shape

T = TypeVar("T")

WEIGHT_VERSION = "default"
# Fields that we lack, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("image_data", "video_data", "audio_data"), ([],)),
    "custom_logit_processor": (),
    "session_params": (),
    "input_embeds": (),
    "return_hidden_states": (False,),
    "bootstrap_room": (),
    "lora_path": (),
}


class SamplingParams(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    max_new_tokens: Count | None = None
    min_new_tokens: Count = 0
    sampling_seed: int | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: Json | str | None = None
    spaces_between_special_tokens: bool = True  # It has no effect on a tokenizer.json.


_Params = Annotated[Json, shaped_like(SamplingParams)]


class GenerateFields(Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: Annotated[list[Any], IDS_OR_LISTS] | None = None
    sampling_params: _Params | list[_Params] = {}
    rid: RequestId | list[RequestId] | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    top_logprobs_num: TopCount = 0
    return_text_in_logprobs: bool = False
    token_ids_logprob: Annotated[list[Any], IDS_OR_LISTS] = []


async def create(request: web.Request) -> web.StreamResponse:
    front = frontend(request)
    body = refuse_unsupported(await read_object(request), UNSUPPORTED)
    fields, share = typed(body, GenerateFields), front.shares.read(request, body)
    if (fields.text is None) == (fields.input_ids is None):
        raise invalid("text", "give either text or input_ids")
    field, value = ("input_ids", fields.input_ids) if fields.text is None else ("text", fields.text)
    batch = split_batch(value)
    jobs = await _jobs(front, fields, field, batch or [value])
    as_list = bool(batch) or len(jobs) > 1
    writer = _Writer(front, fields)
    with front.engine.generate(jobs, share, request[VISIT]) as generation:
        if fields.stream:
            incremental = front.settings.incremental_streaming_output
            return await event_stream(request, _events(writer, generation, incremental, as_list))
        choices = await generation.finished()
    replies = await render(choices, lambda choice: writer.reply(choice, choice.whole()))
    return json_reply(replies if as_list else replies[0])


async def _jobs(front: Frontend, fields: GenerateFields, field: str, given: list[Any]) -> list[Job]:
    check_choices(len(given), field)
    rid = fields.rid or uuid.uuid4().hex
    if isinstance(rid, str) and len(given) > 1:
        rid = [f"{rid}_{i}" for i in range(len(given))]
    rids = _one_each(rid, len(given), "rid")
    if len(set(rids)) < len(rids):
        raise invalid("rid", "names two prompts alike")
    all_params = _one_each(fields.sampling_params, len(given), "sampling_params")
    named = split_batch(fields.token_ids_logprob) or [fields.token_ids_logprob] * len(given)
    all_ids = _one_each(named, len(given), "token_ids_logprob")
    jobs: list[Job] = []
    forms: dict[tuple[int, str], Form] = {}  # Prompts that share parameters share a grammar.
    for value, name, raw, ids in zip(given, rids, all_params, all_ids, strict=True):
        params = typed(raw, SamplingParams, "sampling_params")
        if params.sampling_seed is not None:
            params.seed = params.sampling_seed
        params.min_tokens = params.min_new_tokens or params.min_tokens
        front.prompts.check_ids(params.stop_token_ids, "sampling_params.stop_token_ids")
        check_choices(len(jobs) + params.n, "sampling_params.n")
        if field == "input_ids" and isinstance(value, str):
            raise invalid(field, "expected token ids, not text")
        tokens = await front.prompts.from_value(value, field)
        start = fields.logprob_start_len if fields.return_logprob else -1
        if start > len(tokens):
            raise invalid("logprob_start_len", f"is past the prompt's {len(tokens)} tokens")
        prompt = Prompt(tokens, field, len(tokens) if start < 0 else min(start + 1, len(tokens)))
        length = Length("sampling_params.max_new_tokens", params.max_new_tokens, 128)
        markup = front.forms.chats.markup_after(_ending(front, tokens))
        if (form := forms.get(key := (id(raw), markup.reasoning))) is None:
            form = forms[key] = await front.forms.of_text(read_shape(raw, {}), markup)
        jobs += front.maker.jobs(name, prompt, params, length, _logprobs(front, fields, ids), form)
    return jobs


def _ending(front: Frontend, tokens: Int32) -> str:
    """Enough of the prompt to tell whether it has begun the reasoning."""
    return b"".join(map(front.vocabulary.token_bytes, tokens[-16:].tolist())).decode(
        errors="replace"
    )


def _logprobs(front: Frontend, fields: GenerateFields, named: object) -> Logprobs:
    if not fields.return_logprob:
        return Logprobs()
    ids = typed(named, list[int], "token_ids_logprob")
    if len(ids) > MAX_SCORED_IDS:
        raise invalid("token_ids_logprob", f"may name at most {MAX_SCORED_IDS} tokens")
    front.prompts.check_ids(ids, "token_ids_logprob")
    return Logprobs(True, fields.top_logprobs_num, tuple(ids))


def _one_each(value: T | list[T], prompts: int, field: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * prompts
    if len(value) != prompts:
        raise invalid(field, f"has {len(value)} entries for {prompts} prompts")
    return value


async def _events(
    writer: "_Writer", generation: Generation, incremental: bool, indexed: bool
) -> AsyncIterator[Json]:
    async for choice in generation.changes():
        event = writer.reply(choice, choice.take_new() if incremental else choice.whole())
        yield {**event, "index": choice.index} if indexed else event


class _Writer:
    def __init__(self, front: Frontend, fields: GenerateFields) -> None:
        self._vocabulary = front.vocabulary
        self._speculates = front.settings.speculation.most > 0
        self._fields = fields
        # Every cumulative event repeats these, so they are encoded once.
        self._prompt_logprobs = cache(self._encode_prompt_logprobs)

    def reply(self, choice: Choice, piece: Piece) -> Json:
        usage = choice.usage
        meta: Json = {
            "id": choice.job.rid,
            "finish_reason": _finish_reason(choice),
            "prompt_tokens": len(choice.job.prompt.tokens),
            "completion_tokens": usage.completion_tokens,
            "cached_tokens": usage.cached_tokens,
            "reasoning_tokens": usage.reasoning_tokens,
            "transferred_tokens": usage.transferred_tokens,
            "num_retractions": usage.preemptions,
            "weight_version": WEIGHT_VERSION,
            "dp_rank": usage.dp_group,
        }
        if self._speculates:
            meta |= _speculation(usage)
        if choice.job.rules.draft_marks:
            meta["draft_marks"] = piece.draft_marks
        if not choice.running:
            meta["e2e_latency"] = time.monotonic() - choice.started
        if self._fields.return_logprob:
            meta |= (
                self._prompt_logprobs(choice)
                if piece.first
                else self._columns(choice, "input", [], [])
            )
            meta |= self._columns(choice, "output", [], piece.logprobs)
        return {"text": piece.text, "output_ids": piece.token_ids, "meta_info": meta}

    def _encode_prompt_logprobs(self, choice: Choice) -> Json:
        start = self._fields.logprob_start_len
        first = choice.job.prompt.tokens[start : start + 1].tolist() if start >= 0 else []
        columns = self._columns(choice, "input", first, choice.prompt_logprobs)
        return {name: Raw(json.encode(column)) for name, column in columns.items()}

    def _columns(
        self, choice: Choice, side: str, unscored: Sequence[int], entries: Sequence[Logprob]
    ) -> Json:
        chosen = [self._triple(token_id, None) for token_id in unscored]
        chosen += [self._triple(entry.token_id, entry.logprob) for entry in entries]
        columns: Json = {f"{side}_token_logprobs": chosen}
        top, named = choice.job.sampling.top_logprobs, choice.job.steering.scored_ids
        for name, places in ("top", slice(top)), ("token_ids", slice(top, None)):
            if top if name == "top" else named:
                rows = [[self._triple(*pair) for pair in entry.top[places]] for entry in entries]
                columns[f"{side}_{name}_logprobs"] = [None] * len(unscored) + rows
        return columns

    def _triple(self, token_id: int, logprob: float | None) -> list[Any]:
        spelt = self._fields.return_text_in_logprobs
        return [logprob, token_id, self._vocabulary.token_text(token_id) if spelt else None]


def _speculation(usage: Usage) -> Json:
    """As in SGLang, every decode step counts as verifying. Two counts have an older name too."""
    return {
        "spec_verify_ct": usage.decode_steps,
        "spec_accept_length": usage.completion_tokens / max(1, usage.decode_steps),
        "spec_accept_rate": usage.accepted / max(1, usage.drafted),
        **dict.fromkeys(["spec_num_proposed_drafts", "spec_draft_token_num"], usage.drafted),
        **dict.fromkeys(["spec_num_correct_drafts", "spec_accept_token_num"], usage.accepted),
    }


def _finish_reason(choice: Choice) -> Json | None:
    match choice.state:
        case Running():
            return None
        case ReachedLength():
            return {"type": "length", "length": choice.usage.completion_tokens}
        case Aborted():
            return {"type": "abort", "message": "aborted by /abort_request", "status_code": None}
        case state:
            return {"type": "stop", "matched": matched_stop(state)}
