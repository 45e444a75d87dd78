"""POST /v1/chat/completions"""

from collections.abc import Collection
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.markup.chats import Function, Named
from outrider.protocol.base import Count
from outrider.protocol.markup import Content, Reasoning
from outrider.protocol.outputs import Logprob
from outrider.tokenizer.bodies import Json, read_declared, shaped_like, typed, typed_as_named
from outrider.tokenizer.columns import logprob_list
from outrider.tokenizer.errors import invalid
from outrider.tokenizer.fields import EVERY_DIALECT, RouteFields
from outrider.tokenizer.forms import Conversation
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.generation import Choice, Piece
from outrider.tokenizer.jobs import Length, Prompt, TopCount
from outrider.tokenizer.lazy_json import concatenated
from outrider.tokenizer.part_column import Passage, ToolCall
from outrider.tokenizer.routes import conversing, openai
from outrider.tokenizer.routes.chat_messages import Messages, read_messages
from outrider.tokenizer.routes.conversing import MAX_TOOLS, ToolName
from outrider.tokenizer.shapes import read_shape


class FunctionFields(Struct):
    name: ToolName
    description: str = ""
    parameters: Json = {}
    strict: bool = False

    def function(self) -> Function:
        return Function(self.name, self.description, self.parameters, self.strict)


class _Tool(Struct):
    function: Annotated[Json, shaped_like(FunctionFields)]


_TOOLS = {"function": _Tool}


class _AllowedTools(Struct):
    tools: Annotated[list[Annotated[Json, shaped_like(_TOOLS)]], Meta(max_length=MAX_TOOLS)]
    mode: Annotated[str, Meta(examples=["auto", "required"])] = "auto"


class _AllowedChoice(Struct):
    allowed_tools: Annotated[Json, shaped_like(_AllowedTools)]


_CHOICES: dict[str, type[_Tool | _AllowedChoice]] = {**_TOOLS, "allowed_tools": _AllowedChoice}


class ConversationFields(conversing.TemplateFields, kw_only=True):
    messages: Messages
    tools: Annotated[list[Annotated[Json, shaped_like(_TOOLS)]], Meta(max_length=MAX_TOOLS)] = []  # noqa: RUF012
    tool_choice: str | Annotated[Json, shaped_like(_CHOICES)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatFields(openai.OpenAIFields, kw_only=True):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


FIELDS = RouteFields(ConversationFields, ChatFields, *EVERY_DIALECT)


async def create(request: web.Request) -> web.StreamResponse:
    front = frontend(request)
    fields = typed(body := FIELDS.read(await read_declared(request)), ChatFields)
    if fields.top_logprobs and not fields.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    tokens, form = await front.forms.of_chat(await conversation(body), read_shape(body, {}))
    length = (
        Length("max_tokens", fields.max_tokens, front.max_tokens)
        if fields.max_completion_tokens is None
        else Length("max_completion_tokens", fields.max_completion_tokens, front.max_tokens)
    )
    prompt = Prompt(tokens, "messages", len(tokens) if fields.prompt_logprobs is None else 1)
    logprobs = fields.scores(fields.top_logprobs if fields.logprobs else None, front.prompts)
    rid = openai.request_id(fields, "chatcmpl")
    jobs = front.maker.jobs(rid, prompt, fields, length, logprobs, form)
    return await openai.reply(request, body, fields, jobs, _ChatDialect(front.vocabulary, fields))


async def conversation(body: Json) -> Conversation:
    fields = typed(body, ConversationFields)
    messages = await read_messages(fields.messages, fields.continue_final_message)
    functions = [_function(t, path) async for path, t in conversing.numbered(fields.tools, "tools")]
    functions, choice = _chosen(functions, fields.tool_choice)
    chat = conversing.chat_of(
        messages,
        functions,
        choice,
        fields,
        parallel=fields.parallel_tool_calls,
        effort=fields.reasoning_effort,
        add_generation_prompt=fields.add_generation_prompt,
        continues=fields.continue_final_message and messages[-1]["role"] == "assistant",
    )
    return Conversation(chat, "messages", fields.add_special_tokens, fields.include_reasoning)


def _chosen(functions: list[Function], given: str | Json) -> tuple[list[Function], str | Named]:
    """The functions that the model is shown, and whether or which it must call."""
    if isinstance(given, str):
        return functions, given
    choice = typed_as_named(given, _CHOICES, "tool_choice", "function")
    if isinstance(choice, _Tool):
        return functions, Named(_function(given, "tool_choice").name)
    allowed = typed(choice.allowed_tools, _AllowedTools, path := "tool_choice.allowed_tools")
    names = [_function(tool, f"{path}.tools[{i}]").name for i, tool in enumerate(allowed.tools)]
    return only_allowed(functions, names, allowed.mode)


def only_allowed(
    functions: list[Function], names: Collection[str], mode: str
) -> tuple[list[Function], str]:
    """The functions and the choice that a `tool_choice` of type `allowed_tools` leaves."""
    if mode.lower() not in ("auto", "required"):
        raise invalid("tool_choice", "the mode of allowed_tools must be auto or required")
    allowed = set(names)
    if unknown := allowed - {function.name for function in functions}:
        raise invalid("tool_choice", f"allows {min(unknown)[:100]!r}, which is not among the tools")
    return [function for function in functions if function.name in allowed], mode.lower()


def _function(given: Json, path: str) -> Function:
    tool = typed_as_named(given, _TOOLS, path, "function")
    return typed(tool.function, FunctionFields, f"{path}.function").function()


class _ChatDialect:
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    lifts_prompt_logprobs = True

    def __init__(self, vocabulary: Vocabulary, fields: ChatFields) -> None:
        self._vocabulary = vocabulary
        self._fields = fields

    def opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None}]

    def content(self, choice: Choice, piece: Piece, streamed: bool) -> Json:
        logprobs = None
        if self._fields.logprobs:
            entries = choice.logprobs.between(piece.start, piece.stop)
            logprobs = {"content": logprob_list(map(self._scored, entries))}
        said = _said(choice, piece)
        if streamed:
            return {"delta": said, "logprobs": logprobs}
        message = {"role": "assistant", "reasoning_content": None, "tool_calls": None} | said
        return {"message": message, "logprobs": logprobs}

    def _scored(self, entry: Logprob) -> Json:
        alternatives = self._fields.alternatives(entry, self._fields.top_logprobs)
        top = [self._logprob(*pair) for pair in alternatives]
        return self._logprob(entry.token_id, entry.logprob) | {"top_logprobs": top}

    def _logprob(self, token_id: int, logprob: float) -> Json:
        as_id = self._fields.return_tokens_as_token_ids
        return {
            "token": f"token_id:{token_id}" if as_id else self._vocabulary.token_text(token_id),
            "bytes": list(self._vocabulary.token_bytes(token_id)),
            "logprob": logprob,
        }


def _said(choice: Choice, piece: Piece) -> Json:
    parts = piece.parts
    passages = [part for part in parts if isinstance(part, Passage)]
    said: Json = {"content": concatenated(p.text for p in passages if p.kind is Content)}
    if reasoning := concatenated(p.text for p in passages if p.kind is Reasoning):
        said["reasoning_content"] = said["reasoning"] = reasoning
    if calls := [part for part in parts if isinstance(part, ToolCall)]:
        said["content"] = said["content"] or None
        numbered = enumerate(calls, piece.calls_before - (not calls[0].begins))
        said["tool_calls"] = [_tool_call(choice, number, call) for number, call in numbered]
    return said


def _tool_call(choice: Choice, number: int, call: ToolCall) -> Json:
    """Only a call's first chunk has its id and name, since clients join what chunks repeat."""
    if not call.begins:
        return {"index": number, "function": {"arguments": call.arguments}}
    return {
        "index": number,
        "id": f"call_{choice.call_id(number)}",
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }
