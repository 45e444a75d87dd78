"""POST /v1/responses, without stored state: its requests."""

import uuid
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from outrider.markup.chats import Named
from outrider.protocol.base import Positive
from outrider.tokenizer.answering import generating
from outrider.tokenizer.bodies import Json, read_declared, shaped_like, typed, typed_as_named
from outrider.tokenizer.errors import ApiError, invalid
from outrider.tokenizer.field_table import STATELESS
from outrider.tokenizer.fields import EVERY_DIALECT, RouteFields
from outrider.tokenizer.forms import Conversation
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.jobs import Length, Logprobs, Prompt, RequestId, SamplingFields
from outrider.tokenizer.replies import event_stream, lazy_json_reply
from outrider.tokenizer.routes import conversing
from outrider.tokenizer.routes.conversing import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, Text
from outrider.tokenizer.routes.responses_out import ResponseWriter
from outrider.tokenizer.routes.responses_tools import FUNCTIONS, TOOLS, Tools, qualified
from outrider.tokenizer.shapes import Format, read_shape

_TEXTS = dict.fromkeys(
    ("input_text", "output_text", "text", "reasoning_text", "summary_text"), Text
)
_Texts = Annotated[list[Annotated[Json, shaped_like(_TEXTS)]], Meta(max_length=MAX_PARTS)]


class _Message(Struct):
    role: Annotated[str, Meta(examples=["user", "assistant", "developer"])]
    content: str | _Texts


class _Call(Struct):
    call_id: str
    name: str
    arguments: str = ""
    namespace: str = ""


class _CustomCall(Struct):
    call_id: str
    name: str
    input: str = ""
    namespace: str = ""


class _CallOutput(Struct):
    call_id: str
    output: str | _Texts


class _Thought(Struct):
    content: _Texts = []
    summary: _Texts = []


class _Effort(Struct):
    effort: str = ""


class _TextOptions(Struct):
    format: Format = {}


_ITEMS: dict[str, type[_Message | _Call | _CustomCall | _CallOutput | _Thought]] = {
    "message": _Message,
    "function_call": _Call,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
    "reasoning": _Thought,
}
_Items = Annotated[
    list[Annotated[Json, shaped_like(_ITEMS)]], Meta(min_length=1, max_length=MAX_MESSAGES)
]


class ConversationFields(conversing.TemplateFields, kw_only=True):
    input: str | _Items
    instructions: str = ""
    tools: Annotated[list[Annotated[Json, shaped_like(TOOLS)]], Meta(max_length=MAX_TOOLS)] = []  # noqa: RUF012
    tool_choice: str | Annotated[Json, shaped_like(FUNCTIONS)] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Annotated[Json, shaped_like(_Effort)] = {}  # noqa: RUF012


class ResponsesFields(SamplingFields, kw_only=True):
    model: str = ""
    stream: bool = False
    max_output_tokens: Positive | None = None
    text: Annotated[Json, shaped_like(_TextOptions)] = {}  # noqa: RUF012
    include: list[str] = []  # noqa: RUF012
    metadata: dict[str, str] = {}  # noqa: RUF012
    rid: RequestId | None = None


FIELDS = RouteFields(
    ConversationFields, ResponsesFields, *EVERY_DIALECT, without=("n", "return_draft_marks")
)


async def create(request: web.Request) -> web.StreamResponse:
    front, body = frontend(request), FIELDS.read(await read_declared(request))
    fields, talk = typed(body, ResponsesFields), typed(body, ConversationFields)
    if "message.output_text.logprobs" in fields.include:
        raise invalid("include", "logprobs are not supported here; /v1/chat/completions has them")
    shape = read_shape(body, {"text.format": typed(fields.text, _TextOptions, "text").format})
    await (tools := Tools()).read(talk.tools)
    tokens, form = await front.forms.of_chat(await _conversation(talk, tools), shape)
    rid, prompt = fields.rid or f"resp_{uuid.uuid4().hex}", Prompt(tokens, "input", len(tokens))
    length = Length("max_output_tokens", fields.max_output_tokens, front.max_tokens)
    jobs = front.maker.jobs(rid, prompt, fields, length, Logprobs(), form)
    echoed = {
        "model": front.settings.served_model_name,
        "instructions": talk.instructions or None,
        "text": {"format": {"type": "text"}} | fields.text,
        "tools": tools.offered,
        **{n: getattr(talk, n) for n in ("tool_choice", "parallel_tool_calls", "reasoning")},
        **{name: getattr(fields, name) for name in ("max_output_tokens", "metadata")},
    }
    with generating(request, body, jobs) as generation:
        writer = ResponseWriter(echoed, tools, generation.choices[0])
        if fields.stream:
            return await event_stream(request, writer.events(), named=True)
        await generation.finished()
        return await lazy_json_reply(request, writer.whole())


async def stored(request: web.Request) -> web.Response:
    raise ApiError(404, STATELESS)


async def _conversation(fields: ConversationFields, tools: Tools) -> Conversation:
    system = fields.instructions
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    items = (
        [{"role": "user", "content": fields.input}]
        if isinstance(fields.input, str)
        else fields.input
    )
    calls = conversing.EarlierCalls("input")
    async for path, item in conversing.numbered(items, "input"):
        _add(messages, item, path, calls)
    choice = fields.tool_choice
    chat = conversing.chat_of(
        messages,
        tools.functions,
        choice
        if isinstance(choice, str)
        else Named(typed_as_named(choice, FUNCTIONS, "tool_choice").name),
        fields,
        parallel=fields.parallel_tool_calls,
        effort=typed(fields.reasoning, _Effort, "reasoning").effort,
    )
    return Conversation(chat, "input", fields.add_special_tokens, fields.include_reasoning)


def _add(messages: list[Json], given: Json, path: str, calls: conversing.EarlierCalls) -> None:
    """An assistant's reasoning, text and calls are items apart, but one turn."""

    def turn(without: set[str]) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(name) for name in without):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    match typed_as_named(given, _ITEMS, path, "message"):
        case _Message(named, content):
            role = conversing.role_of(named, ("user", "assistant", "system", "developer"), path)
            text = conversing.text_of(content, _TEXTS, f"{path}.content")
            if role == "assistant":
                turn({"content"})["content"] = text
            elif role == "system" and len(messages) == 1 and messages[0]["role"] == role:
                messages[0]["content"] += f"\n\n{text}"  # Templates expect one.
            else:
                messages.append({"role": role, "content": text})
        case _Thought(content, summary):
            text = conversing.text_of(content, _TEXTS, f"{path}.content") or conversing.text_of(
                summary, _TEXTS, f"{path}.summary"
            )
            turn({"reasoning_content", "content", "tool_calls"})["reasoning_content"] = text
        case _Call(call_id, name, arguments, namespace):
            call = calls.read(call_id, qualified(namespace, name), arguments)
            turn(set()).setdefault("tool_calls", []).append(call)
        case _CustomCall(call_id, name, text, namespace):
            call = conversing.earlier_call(call_id, qualified(namespace, name), {"input": text})
            turn(set()).setdefault("tool_calls", []).append(call)
        case _CallOutput(call_id, output):
            text = conversing.text_of(output, _TEXTS, f"{path}.output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
