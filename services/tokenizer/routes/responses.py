"""POST /v1/responses, without stored state: its requests."""

import uuid
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from outrider.markup.chats import Function, Named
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
from outrider.tokenizer.routes.chat import only_allowed
from outrider.tokenizer.routes.conversing import MAX_TOOLS, ToolName
from outrider.tokenizer.routes.responses_items import Items, read_items
from outrider.tokenizer.routes.responses_out import ResponseWriter
from outrider.tokenizer.routes.responses_tools import FUNCTIONS, TOOLS, Tools, qualified
from outrider.tokenizer.shapes import Format, read_shape


class _Effort(Struct):
    effort: str = ""


class _TextOptions(Struct):
    format: Format = {}


class _AllowedTools(Struct):
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)]
    mode: Annotated[str, Meta(examples=["auto", "required"])] = "auto"


class _ToolName(Struct):
    name: ToolName
    namespace: str = ""


_NAMES = dict.fromkeys(FUNCTIONS, _ToolName)
_CHOICES: dict[str, type[_ToolName | _AllowedTools]] = {**_NAMES, "allowed_tools": _AllowedTools}


class ConversationFields(conversing.TemplateFields, kw_only=True):
    input: str | Items
    instructions: str = ""
    tools: Annotated[list[Annotated[Json, shaped_like(TOOLS)]], Meta(max_length=MAX_TOOLS)] = []  # noqa: RUF012
    tool_choice: str | Annotated[Json, shaped_like(_CHOICES)] = "auto"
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
        "tool_choice": choice.lower() if isinstance(choice := talk.tool_choice, str) else choice,
        **{name: getattr(talk, name) for name in ("parallel_tool_calls", "reasoning")},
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
    messages = await read_items(fields.instructions, fields.input, tools)
    functions, choice = _chosen(tools.functions, fields.tool_choice)
    chat = conversing.chat_of(
        messages,
        functions,
        choice,
        fields,
        parallel=fields.parallel_tool_calls,
        effort=typed(fields.reasoning, _Effort, "reasoning").effort,
    )
    return Conversation(chat, "input", fields.add_special_tokens, fields.include_reasoning)


def _chosen(functions: list[Function], given: str | Json) -> tuple[list[Function], str | Named]:
    """The functions that the model is shown, and whether or which it must call."""
    if isinstance(given, str):
        return functions, given
    if isinstance(choice := typed_as_named(given, _CHOICES, "tool_choice"), _ToolName):
        return functions, Named(qualified(choice.namespace, choice.name))
    allowed = (
        typed_as_named(tool, _NAMES, f"tool_choice.tools[{index}]")
        for index, tool in enumerate(choice.tools)
        if not conversing.is_hosted(tool, TOOLS)
    )
    return only_allowed(functions, [qualified(t.namespace, t.name) for t in allowed], choice.mode)
