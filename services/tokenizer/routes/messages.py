"""POST /v1/messages, Anthropic's dialect: its requests."""

import uuid
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from outrider.markup.chats import Function, Named
from outrider.protocol.base import Count, Positive
from outrider.tokenizer.answering import generating
from outrider.tokenizer.bodies import (
    Json,
    read_declared,
    shaped_like,
    typed,
    typed_as_named,
)
from outrider.tokenizer.errors import invalid
from outrider.tokenizer.fields import EVERY_DIALECT, RouteFields
from outrider.tokenizer.forms import Conversation
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.jobs import Length, Logprobs, Prompt, RequestId, SamplingFields, StopString
from outrider.tokenizer.replies import event_stream, json_reply, lazy_json_reply
from outrider.tokenizer.routes import conversing
from outrider.tokenizer.routes.content_parts import Content, text_of
from outrider.tokenizer.routes.conversing import MAX_MESSAGES, MAX_TOOLS, ToolName
from outrider.tokenizer.routes.history import History
from outrider.tokenizer.routes.messages_out import MessageWriter
from outrider.tokenizer.shapes import Format, read_shape
from outrider.tokenizer.sharing import Name

# Claude Code's first system block. It varies, which would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class _Message(Struct):
    role: Annotated[str, Meta(examples=["user", "assistant"])]
    content: Content | None = None


class _Tool(Struct):
    name: ToolName
    input_schema: Json = {}
    description: str = ""
    strict: bool = False


class _Choice(Struct):
    type: Annotated[str, Meta(examples=["auto", "any", "tool", "none"])] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: Annotated[str, Meta(examples=["enabled", "adaptive", "disabled"])] = ""
    budget_tokens: Count | None = None


class _Output(Struct):
    format: Format = {}
    effort: str = ""


class _Metadata(Struct):
    user_id: Name = ""


_TOOLS = {"custom": _Tool}


class ConversationFields(conversing.TemplateFields, kw_only=True):
    messages: Annotated[
        list[Annotated[Json, shaped_like(_Message)]], Meta(min_length=1, max_length=MAX_MESSAGES)
    ]
    system: Content = ""
    tools: Annotated[list[Annotated[Json, shaped_like(_TOOLS)]], Meta(max_length=MAX_TOOLS)] = []  # noqa: RUF012
    tool_choice: Annotated[Json, shaped_like(_Choice)] = {}  # noqa: RUF012
    thinking: Annotated[Json, shaped_like(_Thinking)] = {}  # noqa: RUF012
    output_config: Annotated[Json, shaped_like(_Output)] = {}  # noqa: RUF012


class MessagesFields(SamplingFields, kw_only=True):
    max_tokens: Positive
    model: str = ""
    stream: bool = False
    stop_sequences: Annotated[list[StopString], Meta(max_length=64)] = []  # noqa: RUF012
    output_format: Format = {}  # noqa: RUF012
    metadata: Annotated[Json, shaped_like(_Metadata)] = {}  # noqa: RUF012
    rid: RequestId | None = None


FIELDS = RouteFields(
    ConversationFields, MessagesFields, *EVERY_DIALECT, without=("n", "return_draft_marks")
)
COUNT_FIELDS = RouteFields(ConversationFields, generates=False)


async def create(request: web.Request) -> web.StreamResponse:
    front, body = frontend(request), FIELDS.read(await read_declared(request))
    fields = typed(body, MessagesFields)
    fields.stop = [
        *fields.stop_sequences,
        *([fields.stop] if isinstance(fields.stop, str) else fields.stop),
    ]
    talk = await _conversation(body)
    output = typed(body.get("output_config", {}), _Output, "output_config")
    formats = {"output_config.format": output.format, "output_format": fields.output_format}
    tokens, form = await front.forms.of_chat(talk, read_shape(body, formats))
    rid, prompt = fields.rid or f"msg_{uuid.uuid4().hex}", Prompt(tokens, "messages", len(tokens))
    # Agents state the most that their usual model can write, whatever room there is.
    length = Length("max_tokens", None, fields.max_tokens)
    budget = typed(body.get("thinking", {}), _Thinking, "thinking").budget_tokens
    if budget is not None:
        fields.thinking_token_budget = budget
    jobs = front.maker.jobs(rid, prompt, fields, length, Logprobs(), form)
    user = typed(fields.metadata, _Metadata, "metadata").user_id
    with generating(request, {"user": user} | body, jobs) as generation:
        writer = MessageWriter(front.settings.served_model_name, generation.choices[0])
        if fields.stream:
            return await event_stream(request, writer.events(), named=True)
        await generation.finished()
        return await lazy_json_reply(request, writer.message())


async def count_tokens(request: web.Request) -> web.Response:
    front, body = frontend(request), COUNT_FIELDS.read(await read_declared(request))
    return json_reply({"input_tokens": len(await front.forms.count(await _conversation(body)))})


async def _conversation(body: Json) -> Conversation:
    fields = typed(body, ConversationFields)
    system = text_of(fields.system, "system")
    if system.startswith(_BILLING):
        system = system.partition("\n")[2]
    history = History("messages")
    if system:
        history.add("system", system, "system")
    async for path, given in conversing.numbered(fields.messages, "messages"):
        message = typed(given, _Message, path)
        role = conversing.role_of(message.role, ("user", "assistant", "system", "developer"), path)
        history.add(role, message.content, f"{path}.content")
    choice = typed(fields.tool_choice, _Choice, "tool_choice")
    choices: dict[str, str | Named] = {"auto": "auto", "none": "none", "any": "required"}
    choices["tool"] = Named(choice.name)
    if choice.type.lower() not in choices:
        raise invalid("tool_choice.type", f"expected one of {', '.join(choices)}")
    modes = {"enabled": True, "adaptive": True, "disabled": False, "": None}
    if (mode := typed(fields.thinking, _Thinking, "thinking").type.lower()) not in modes:
        raise invalid("thinking.type", "expected enabled, adaptive or disabled")
    effort = typed(fields.output_config, _Output, "output_config").effort
    last = history.messages[-1]
    continues = last["role"] == "assistant" and "tool_calls" not in last
    chat = conversing.chat_of(
        history.checked(continues),
        await _functions(fields.tools),
        choices[choice.type.lower()],
        fields,
        parallel=not choice.disable_parallel_tool_use,
        effort=effort * (mode != "disabled"),
        thinking=modes[mode],
        continues=continues,
    )
    return Conversation(chat, "messages", fields.add_special_tokens, fields.include_reasoning)


async def _functions(tools: list[Json]) -> list[Function]:
    functions = []
    async for path, given in conversing.numbered(tools, "tools"):
        if not conversing.is_hosted(given, _TOOLS):
            tool = typed_as_named(given, _TOOLS, path, "custom")
            functions.append(Function(tool.name, tool.description, tool.input_schema, tool.strict))
    if tools and not functions:
        # Claude Code searches the web so, and would take an invented answer for the findings.
        raise invalid("tools[0].type", "every tool is a hosted one, and this server runs none")
    return functions
