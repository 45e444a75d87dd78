"""POST /tokenize and /detokenize."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from outrider.tokenizer.bodies import read_object, typed
from outrider.tokenizer.errors import invalid
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.jobs import MAX_CHOICES
from outrider.tokenizer.prompts import IDS_OR_LISTS, INLINE_CHARS, split_batch
from outrider.tokenizer.replies import json_reply
from outrider.tokenizer.routes import chat

MAX_TOKENS = 1 << 20


class TokenizeFields(Struct, kw_only=True):
    prompt: str | Annotated[list[str], Meta(max_length=MAX_CHOICES)]
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeFields(Struct, kw_only=True):
    tokens: Annotated[list[Any], Meta(max_length=MAX_TOKENS), IDS_OR_LISTS]
    skip_special_tokens: bool = True


async def tokenize(request: web.Request) -> web.Response:
    front, body = frontend(request), await read_object(request)
    if "messages" in body and "prompt" in body:
        raise invalid("prompt", "give either prompt or messages")
    fields = typed({"prompt": ""} | body if "messages" in body else body, TokenizeFields)
    if "messages" in body:
        encoded = [await front.forms.count(await chat.conversation(body))]
    else:
        texts = [fields.prompt] if isinstance(fields.prompt, str) else fields.prompt
        encoded = await front.prompts.encode(texts, "prompt", fields.add_special_tokens)
    columns: dict[str, list[Any]] = {"tokens": encoded, "count": list(map(len, encoded))}
    if fields.return_token_strs:
        name = front.vocabulary.tokenizer.id_to_token
        columns["token_strs"] = await front.prompts.run(
            False, lambda: [list(map(name, ids)) for ids in encoded]
        )
    one = isinstance(fields.prompt, str)
    reply = {key: column[0] if one else column for key, column in columns.items()}
    return json_reply(reply | {"max_model_len": front.max_tokens})


async def detokenize(request: web.Request) -> web.Response:
    front, fields = frontend(request), typed(await read_object(request), DetokenizeFields)
    batch = split_batch(fields.tokens)
    lists = (
        typed(batch, list[list[int]], "tokens")
        if batch
        else [typed(fields.tokens, list[int], "tokens")]
    )
    if (count := sum(map(len, lists))) > MAX_TOKENS or len(lists) > MAX_CHOICES:
        raise invalid("tokens", f"may have {MAX_TOKENS} ids, in at most {MAX_CHOICES} lists")
    for ids in lists:
        front.prompts.check_ids(ids, "tokens")
    decode = front.vocabulary.tokenizer.decode_batch
    texts = await front.prompts.run(
        count <= INLINE_CHARS, lambda: decode(lists, skip_special_tokens=fields.skip_special_tokens)
    )
    return json_reply(dict.fromkeys(("text", "prompt"), texts if batch else texts[0]))
