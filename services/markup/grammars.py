"""The llguidance grammar of a whole output: any reasoning, then calls or a shaped answer."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.markup.call_grammars import call_grammar
from outrider.markup.chats import Chat, Function, Named
from outrider.markup.depths import check_grammar, check_schema
from outrider.markup.errors import Rejected
from outrider.markup.lark import ANY, SPACED, Lark, one_of, quoted, regex
from outrider.markup.lark_patterns import lark_pattern
from outrider.markup.lenient_schemas import ANY_OBJECT, enforceable, loosened
from outrider.markup.schema_rewrites import rewrite_schema
from outrider.markup.schemas import Schema
from outrider.markup.shapes import (
    Choices,
    Ebnf,
    Free,
    JsonObject,
    JsonSchema,
    Regex,
    Shape,
    StructuralTag,
)
from outrider.markup.structural_tags import StructuralTags
from outrider.markup.syntaxes import END_THINK, THINK, syntax_of
from outrider.markup.values import to_json
from outrider.protocol.markup import Markup

MAX_LENIENT_CHARS = 128 << 10  # Of the schemas that are not strict. Those past it bind nothing.

_NEWLINES = r"/\n{1,2}/?"
# These take back or count tokens, which a speculated step cannot follow.
_UNSUPPORTED = re.compile(r"^[ \t]*+[?!]?[\w-]++ *+\[[^\]\n]*?\b(stop|max_tokens) *=", re.M)


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._special_ids = {vocabulary.token_text(i): i for i in vocabulary.special_ids}
        self._has_think = vocabulary.tokenizer.token_to_id(THINK) is not None

    def of(self, shape: Shape, markup: Markup, chat: Chat | None) -> str:
        """Empty if nothing constrains the output. A forced call leaves no room for the shape."""
        if chat is None or not chat.callable:
            return "" if isinstance(shape, Free) else self._checked(shape, markup, None)
        if chat.forces_call:
            return self._with_tools(Free(), markup, chat)
        if isinstance(shape, Free):
            strict = any(function.strict for function in chat.functions)
            return self._with_tools(shape, markup, chat) if strict else ""
        self._checked(shape, markup, None)  # Alone first, to lay a fault at the right field.
        return self._with_tools(shape, markup, chat)

    def _with_tools(self, shape: Shape, markup: Markup, chat: Chat) -> str:
        """Only a strict function can be refused. The others are loosened until they compile."""
        functions = _prepared(chat.callable)
        with suppress(Rejected):
            return self._checked(shape, markup, replace(chat, functions=functions))
        bare = tuple(f if f.strict else replace(f, parameters=ANY_OBJECT) for f in functions)
        loosest = self._checked(shape, markup, replace(chat, functions=bare))
        functions = tuple(f if f.strict else self._loosened(f, markup, chat) for f in functions)
        with suppress(Rejected):
            return self._checked(shape, markup, replace(chat, functions=functions))
        return loosest

    def _loosened(self, function: Function, markup: Markup, chat: Chat) -> Function:
        def compiles(parameters: Schema) -> bool:
            alone = replace(function, parameters=dict(parameters))
            with suppress(Rejected):
                return bool(self._checked(Free(), markup, replace(chat, functions=(alone,))))
            return False

        return replace(function, parameters=dict(loosened(function.parameters, compiles)))

    def _checked(self, shape: Shape, markup: Markup, chat: Chat | None) -> str:
        from llguidance import LLMatcher

        field = "tools" if chat else "shape"
        lark = Lark(self._special_ids, field)
        try:
            answer = _with_calls(lark, shape, markup, chat) if chat else _shaped(lark, shape)
            grammar = lark.finish(f"{self._reasoning(lark, markup)} {answer}")
            failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        except UnicodeError:
            raise Rejected(field, "it is not valid Unicode") from None
        if failed:
            raise Rejected(field, f"it cannot be enforced: {_reason(messages[0])}")
        return grammar

    def _reasoning(self, lark: Lark, markup: Markup) -> str:
        if markup.reasoning == "open":
            return f"{lark.until(END_THINK)} {_NEWLINES}"
        if markup.reasoning == "possible" and self._has_think:
            return f"({lark.opening(_NEWLINES, THINK)} {lark.until(END_THINK)} {_NEWLINES})?"
        return ""


def _prepared(functions: Sequence[Function]) -> tuple[Function, ...]:
    """Returns them with the schemas that their grammars are written from."""
    prepared, room = [], MAX_LENIENT_CHARS
    for function in functions:
        if function.input_grammar:
            parameters = _input_parameters(function)
        elif function.strict:
            parameters = rewrite_schema(function.parameters)
        elif (size := len(to_json(function.parameters))) <= room:
            parameters, room = enforceable(function.parameters), room - size
        else:
            parameters = dict(ANY_OBJECT)
        prepared.append(replace(function, parameters=parameters))
    return tuple(prepared)


def _input_parameters(function: Function) -> dict[str, object]:
    try:
        text = {"type": "string", "pattern": lark_pattern(function.input_grammar)}
    except ValueError as error:
        problem = f"the grammar of {function.name} cannot be enforced: {error}"
        raise Rejected("tools", problem) from None
    return {"properties": {"input": text}, "required": ["input"]}


def _with_calls(lark: Lark, shape: Shape, markup: Markup, chat: Chat) -> str:
    many = chat.parallel and not isinstance(chat.choice, Named)
    calls = call_grammar(lark, syntax_of(markup.tools_name), many)
    if chat.forces_call:
        return calls.alone(chat.callable)
    if isinstance(shape, Free):
        return calls.amid_text(chat.callable)
    return one_of(calls.alone(chat.callable), _shaped(lark, shape))


def _shaped(lark: Lark, shape: Shape) -> str:
    match shape:
        case Free():
            return ANY
        case JsonSchema(schema):
            if schema is False:
                raise Rejected("shape", "no value fits the schema")
            check_schema(schema := {} if schema is True else rewrite_schema(schema), "shape")
            return lark.json(schema, SPACED)
        case JsonObject():
            return lark.json({"type": "object"}, SPACED)
        case Regex(pattern):
            return lark.terminal(regex(pattern))
        case Ebnf(text):
            check_grammar(text)
            return lark.nested(_as_lark(text))
        case Choices(options):
            if not options:
                raise Rejected("shape", "there must be at least one choice")
            return lark.terminal(" | ".join(map(quoted, options)))
        case StructuralTag(spec):
            return StructuralTags(lark, partial(_shaped, lark)).of(spec)


def _as_lark(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if re.search(r"^[ \t]*+(%llguidance\b|[?!]?start[ \t]*+:(?!:=))", text, re.M):
        if found := _UNSUPPORTED.search(text):
            raise Rejected("shape", f"a rule's {found[1]}= is not supported; use lazy or suffix=")
        return text
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # It raises nothing more specific.
        raise Rejected("shape", f"neither Lark with a start rule nor GBNF: {error}") from None


def _reason(message: str) -> str:
    """Without the lines of our own grammar that llguidance quotes."""
    lines = [line for line in message.splitlines() if not re.match(r"\s*\d* \|", line)]
    return re.sub(r"at \d+\(\d+\): ", "", " ".join(" ".join(lines).split())).rstrip(" ^")
