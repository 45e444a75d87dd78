"""POST /v1/chat/completions"""

import asyncio
import json
from contextlib import suppress
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from outrider.checkpoint.files import without_nulls
from outrider.checkpoint.vocabulary import Vocabulary
from outrider.protocol.base import Count
from outrider.tokenizer.bodies import Json, typed
from outrider.tokenizer.errors import invalid
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.generation import Choice, Piece
from outrider.tokenizer.jobs import Length, Prompt, TopCount
from outrider.tokenizer.routes import openai

MAX_MESSAGES = 8192
MAX_PARTS = 1024  # Of one message.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "add_special_tokens": (False,),
    "continue_final_message": (False,),
    "modalities": (["text"],),
    "echo": (False,),
    "chat_template": (),
}
ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatFields(openai.OpenAIFields, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool = True
    reasoning_effort: str = ""
    chat_template_kwargs: Json = {}  # noqa: RUF012


class _Message(Struct):
    role: str
    content: str | Annotated[list[Json], Meta(max_length=MAX_PARTS)] = ""
    tool_calls: list[Json] = []


async def create(request: web.Request) -> web.StreamResponse:
    front = frontend(request)
    fields = await openai.read_fields(request, ChatFields, UNSUPPORTED)
    if fields.top_logprobs and not fields.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    messages = []
    for index, message in enumerate(fields.messages):
        messages.append(_plain(message, f"messages[{index}]"))
        if index % 32 == 31:
            await asyncio.sleep(0)  # A long history must not hold up other streams.
    variables: Json = {"add_generation_prompt": fields.add_generation_prompt}
    if fields.reasoning_effort:
        variables["reasoning_effort"] = fields.reasoning_effort
    tokens = await front.prompts.from_messages(messages, variables | fields.chat_template_kwargs)
    length = (
        Length("max_tokens", fields.max_tokens, front.max_tokens)
        if fields.max_completion_tokens is None
        else Length("max_completion_tokens", fields.max_completion_tokens, front.max_tokens)
    )
    jobs = front.maker.jobs(
        openai.request_id(fields, "chatcmpl"),
        Prompt(tokens, "messages", score_from=len(tokens)),
        fields,
        length,
        fields.top_logprobs if fields.logprobs else None,
        fields.cache_salt,
    )
    return await openai.reply(request, fields, jobs, _ChatDialect(front.vocabulary))


def _plain(given: Json, path: str) -> Json:
    """The message as templates expect it: content is one string, and never None."""
    given = without_nulls(given)
    message = typed(given, _Message, path)
    if (role := message.role.lower()) not in ROLES:
        raise invalid(f"{path}.role", f"expected one of {', '.join(ROLES)}")
    if "content" not in given and role != "assistant":
        raise invalid(f"{path}.content", "is required")
    content = message.content
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{path}.content[{i}]") for i, part in enumerate(content))
    for call in message.tool_calls:
        # The API holds arguments as JSON text, and templates as the object itself.
        if isinstance(function := call.get("function"), dict):
            with suppress(KeyError, TypeError, ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"])
    return given | {"role": "system" if role == "developer" else role, "content": content}


def _text(part: Json, path: str) -> str:
    if part.get("type") != "text":
        raise invalid(f"{path}.type", "only text parts are supported")
    return typed(part.get("text"), str, f"{path}.text")


class _ChatDialect:
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None}]

    def content(self, choice: Choice, piece: Piece, streamed: bool) -> Json:
        entries = [
            self._logprob(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._logprob(*top) for top in entry.top]}
            for entry in piece.logprobs
        ]
        logprobs = {"content": entries} if choice.job.rules.logprobs else None
        if streamed:
            return {"delta": {"content": piece.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": piece.text}, "logprobs": logprobs}

    def _logprob(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._vocabulary.token_text(token_id),
            "bytes": list(self._vocabulary.token_bytes(token_id)),
            "logprob": logprob,
        }
