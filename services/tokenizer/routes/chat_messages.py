"""POST /v1/chat/completions: its messages."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from outrider.checkpoint.files import without_nulls
from outrider.tokenizer.bodies import Json, shaped_like, typed
from outrider.tokenizer.routes.content_parts import Content, text_of
from outrider.tokenizer.routes.conversing import MAX_MESSAGES, MAX_PARTS, numbered, role_of
from outrider.tokenizer.routes.history import History

ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class _Called(Struct):
    name: str = ""
    arguments: Any = None
    input: str = ""  # A custom tool's.


_CalledJson = Annotated[Json, shaped_like(_Called)]


class _EarlierCall(Struct):
    id: str | int = ""
    function: _CalledJson = {}
    custom: _CalledJson = {}


class _Message(Struct):
    role: Annotated[str, Meta(examples=list(ROLES[:-1]))]
    content: Annotated[Any, Meta(description="Text or parts. A tool's may be any JSON.")] = None
    tool_calls: Annotated[
        list[Annotated[Json, shaped_like(_EarlierCall)]], Meta(max_length=MAX_PARTS)
    ] = []
    function_call: _CalledJson = {}  # The older form of one call, which a "function" answers.
    name: str = ""
    tool_call_id: str | int = ""
    refusal: str = ""
    reasoning_content: Content = ""
    reasoning: Content | Json = ""  # vLLM's name.
    thinking_blocks: Content = ""  # LiteLLM's.


class _Said(Struct):
    content: Content | None = None


Messages = Annotated[
    list[Annotated[Json, shaped_like(_Message)]], Meta(min_length=1, max_length=MAX_MESSAGES)
]


async def read_messages(messages: list[Json], continue_final_message: bool) -> list[Json]:
    """The messages as templates expect them: content is one string, and never None."""
    history = History("messages")
    async for path, given in numbered(messages, "messages"):
        _add(history, without_nulls(given), path)
    return history.checked(continue_final_message and history.messages[-1]["role"] == "assistant")


def _add(history: History, given: Json, path: str) -> None:
    message = typed(given, _Message, path)
    role = role_of(message.role, ROLES, path)
    if role in ("tool", "function"):
        added = history.add_result(str(message.tool_call_id), message.content, f"{path}.content")
    else:
        content = typed(given, _Said, path).content
        added = history.add(role, content or message.refusal or content, f"{path}.content")
    made = message.tool_calls or [{"function": message.function_call}] * bool(message.function_call)
    if made:  # They replace any copies among the content's parts.
        added["tool_calls"] = [
            _call(history, call, f"{path}.tool_calls[{index}]") for index, call in enumerate(made)
        ]
    reasoning = message.reasoning_content or message.reasoning or message.thinking_blocks
    if reasoning and not isinstance(reasoning, dict):
        added["reasoning_content"] = text_of(reasoning, f"{path}.reasoning_content")
    read = {"tool_calls", "function_call", "reasoning_content"}
    if not isinstance(message.reasoning, str):
        read.add("reasoning")
    for key in given.keys() - read:  # A template may know other fields.
        added.setdefault(key, given[key])


def _call(history: History, given: Json, path: str) -> Json:
    call = typed(given, _EarlierCall, path)
    if call.custom:
        custom = typed(call.custom, _Called, f"{path}.custom")
        return history.call(str(call.id), custom.name, {"input": custom.input})
    called = typed(call.function, _Called, f"{path}.function")
    return history.call(str(call.id), called.name, called.arguments)
