"""How each family writes its calls. A block runs from `opener` to `closer`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from outrider.markup.values import from_json, from_text, to_json, to_python, to_text
from outrider.protocol.markup import ToolsName

THINK, END_THINK = "<think>", "</think>"

Invocation = tuple[str, Mapping[str, Any]]  # A name, and the arguments.
Types = Mapping[str, Mapping[str, tuple[str, ...]]]  # By tool, then by parameter.


class Syntax(ABC):
    opener = "<tool_call>"
    closer = "</tool_call>"
    quotes = '"', '"'  # Between these, a marker is part of a value.
    tokens: tuple[str, ...] = opener, closer  # What a vocabulary may have as special tokens.
    other_openers: tuple[str, ...] = ()  # Each may stand in place of `opener`, or follow it.
    bracket: str | None = None  # The closer ends a JSON value that starts with this, so they nest.
    bare = False  # A block is a JSON object, which needs no opener.
    result_role: str | None = None  # Of a message with one result. None: they go in a user's.
    untyped = False  # Values are text, which only their parameters' types can make sense of.

    @abstractmethod
    def read(self, block: str, types: Types) -> list[Invocation]:
        """Raises ValueError if the block is broken."""

    @abstractmethod
    def write(self, calls: Sequence[Invocation]) -> str: ...

    def write_results(self, results: Sequence[str]) -> str:
        return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)

    def _inside(self, block: str) -> str:
        return block.removeprefix(self.opener).removesuffix(self.closer)


class Hermes(Syntax):
    def read(self, block: str, types: Types) -> list[Invocation]:
        return [_json_call(from_json(self._inside(block)))]

    def write(self, calls: Sequence[Invocation]) -> str:
        objects = (to_json({"name": name, "arguments": arguments}) for name, arguments in calls)
        return "\n".join(f"{self.opener}\n{each}\n{self.closer}" for each in objects)


class Llama(Syntax):
    """A block ends with its object. The first needs no opener, and ";" may open the next."""

    opener = "<|python_tag|>"
    bracket, closer = "{", "}"
    tokens = (opener,)
    bare = True

    def read(self, block: str, types: Types) -> list[Invocation]:
        return [_json_call(from_json(block.removeprefix(";").lstrip().removeprefix(self.opener)))]

    def write(self, calls: Sequence[Invocation]) -> str:
        return "; ".join(to_json({"name": name, "parameters": values}) for name, values in calls)


class Granite(Syntax):
    """A block is a JSON list of calls.

    The template asks for a special token before it, and Granite 3.1 writes plain text instead.
    """

    opener, PLAIN_OPENER = "<|tool_call|>", "<tool_call>"
    other_openers = (PLAIN_OPENER,)
    bracket, closer = "[", "]"
    tokens = opener, PLAIN_OPENER

    def __init__(self, template: str) -> None:
        own_template = self.opener in template
        # Granite's templates do not know the role "tool". Another's might drop this one.
        self.result_role = "tool_response" if own_template else None
        # Only 3.0's template writes the token before a call. Shown it there, 3.1 goes on to leave
        # the opener and the list out of later calls.
        plain = own_template and "assistant_tool_call" not in template
        self._written_opener = self.PLAIN_OPENER if plain else self.opener

    def read(self, block: str, types: Types) -> list[Invocation]:
        calls = from_json(block.removeprefix(self.opener).lstrip().removeprefix(self.PLAIN_OPENER))
        if not isinstance(calls, list):
            raise ValueError("not a list")
        return [_json_call(call) for call in calls]

    def write(self, calls: Sequence[Invocation]) -> str:
        objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return self._written_opener + to_json(objects)


class Mimo(Syntax):
    quotes = "<parameter=", "</parameter>"
    untyped = True
    _FUNCTION = re.compile(r"\s*<function=([^<>]*)>(.*)</function>\s*", re.S)
    _PARAMETER = re.compile(r"\s*<parameter=([^<>]*)>(.*?)</parameter>", re.S)

    def read(self, block: str, types: Types) -> list[Invocation]:
        name, body = _whole(self._FUNCTION, self._inside(block))
        own, arguments = types.get(name, {}), {}
        for key, text in _series(self._PARAMETER, body):
            padded = len(text) > 1 and text[0] == text[-1] == "\n"  # As Qwen3-Coder writes it.
            arguments[key] = from_text(text[1:-1] if padded else text, own.get(key, ()))
        return [(name, arguments)]

    def write(self, calls: Sequence[Invocation]) -> str:
        lines = []
        for name, arguments in calls:
            lines += [self.opener, f"<function={name}>"]
            lines += [f"<parameter={k}>{to_text(v)}</parameter>" for k, v in arguments.items()]
            lines += ["</function>", self.closer]
        return "\n".join(lines)


class Glm(Syntax):
    """GLM-4.5 and 4.6 put a newline after the name, each key and each value."""

    quotes = "<arg_value>", "</arg_value>"
    tokens = (*Syntax.tokens, "<arg_key>", "</arg_key>", *quotes)
    untyped = True
    _FUNCTION = re.compile(r"\s*+([^\s<]++)(.*)", re.S)
    _PARAMETER = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S)

    def read(self, block: str, types: Types) -> list[Invocation]:
        name, body = _whole(self._FUNCTION, self._inside(block))
        own, pairs = types.get(name, {}), _series(self._PARAMETER, body)
        return [(name, {key: from_text(text, own.get(key, ())) for key, text in pairs})]

    def write(self, calls: Sequence[Invocation]) -> str:
        pieces = []
        for name, arguments in calls:
            pieces += [self.opener, name]
            for key, value in arguments.items():
                pieces += [f"<arg_key>{key}</arg_key><arg_value>{to_text(value)}</arg_value>"]
            pieces += [self.closer]
        return "".join(pieces)


class DeepSeekV3(Syntax):
    """V3 and R1 fence the arguments, and V3.1 does not. Either form is read."""

    opener = "<｜tool▁calls▁begin｜>"
    closer = "<｜tool▁calls▁end｜>"
    BEGIN, SEPARATOR, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
    tokens = opener, closer, BEGIN, SEPARATOR, END
    _CALL = re.compile(
        rf"\s*{BEGIN}(?:function{SEPARATOR}([^\s<{{`]++)\s*```json|([^\s<]++){SEPARATOR})"
        rf'((?:[^"<`]++|"(?:[^"\\]++|\\.)*+")*+)(?:```\s*)?{END}'
    )

    def __init__(self, fenced: bool) -> None:
        self._fenced = fenced

    def read(self, block: str, types: Types) -> list[Invocation]:
        calls = _series(self._CALL, self._inside(block))
        return [(fenced or bare, _object(from_json(text))) for fenced, bare, text in calls]

    def write(self, calls: Sequence[Invocation]) -> str:
        form = "function{0}{1}\n```json\n{2}\n```" if self._fenced else "{1}{0}{2}"
        bodies = (form.format(self.SEPARATOR, name, to_json(values)) for name, values in calls)
        joined = ("\n" if self._fenced else "").join(self.BEGIN + b + self.END for b in bodies)
        return self.opener + joined + self.closer

    def write_results(self, results: Sequence[str]) -> str:
        return "".join(f"<｜tool▁output▁begin｜>{each}<｜tool▁output▁end｜>" for each in results)


class Dsml(Syntax):
    opener = "<｜DSML｜function_calls>"
    closer = "</｜DSML｜function_calls>"
    quotes = "<｜DSML｜parameter", "</｜DSML｜parameter>"
    tokens = ("｜DSML｜",)
    INVOKE, END_INVOKE = '<｜DSML｜invoke name="', "</｜DSML｜invoke>"
    _PARAMETER = re.compile(
        rf'\s*{quotes[0]} name="([^"]*)" string="(true|false)">(.*?){quotes[1]}', re.S
    )
    _CALL = re.compile(
        rf'\s*{INVOKE}([^"]*)">((?:(?>{_PARAMETER.pattern}))*+)\s*{END_INVOKE}', re.S
    )

    def read(self, block: str, types: Types) -> list[Invocation]:
        calls: list[Invocation] = []
        for name, body, *_ in _series(self._CALL, self._inside(block)):
            triples = _series(self._PARAMETER, body)
            values = {k: v if string == "true" else from_json(v) for k, string, v in triples}
            calls.append((name, values))
        return calls

    def write(self, calls: Sequence[Invocation]) -> str:
        lines = [self.opener]
        for name, arguments in calls:
            parameters = (
                f'{self.quotes[0]} name="{key}" string="{to_json(isinstance(value, str))}">'
                f"{to_text(value)}{self.quotes[1]}"
                for key, value in arguments.items()
            )
            lines += [f'{self.INVOKE}{name}">', "\n".join(parameters), self.END_INVOKE]
        return "\n".join([*lines, self.closer])

    def write_results(self, results: Sequence[str]) -> str:
        lines = (f"<result>{result}</result>" for result in results)
        return "\n".join(["<function_results>", *lines, "</function_results>"])


class Pythonic(Syntax):
    """A block is a Python list of calls with keyword arguments: `[f(a="x", b=True), g()]`.

    Llama 3.2 may write `TAG` before it, and Llama 4 may put it between `opener` and `closer`.
    """

    opener, closer, TAG = "<|python_start|>", "<|python_end|>", "<|python_tag|>"
    tokens = opener, closer, TAG

    def read(self, block: str, types: Types) -> list[Invocation]:
        raise ValueError("not a call")

    def write(self, calls: Sequence[Invocation]) -> str:
        def written(name: str, arguments: Mapping[str, Any]) -> str:
            return f"{name}({', '.join(f'{k}={to_python(v)}' for k, v in arguments.items())})"

        return f"[{', '.join(written(*call) for call in calls)}]"


def syntax_of(name: ToolsName, template: str = "") -> Syntax:
    """The template shows which variant to write. Earlier calls need a syntax even with "none"."""
    match name:
        case "hermes" | "none":
            return Hermes()
        case "llama":
            return Llama()
        case "mimo":
            return Mimo()
        case "glm":
            return Glm()
        case "deepseek_v3":
            return DeepSeekV3(fenced=DeepSeekV3.SEPARATOR not in template or "```" in template)
        case "deepseek_v32":
            return Dsml()
        case "granite":
            return Granite(template)
        case "pythonic":
            return Pythonic()


def _json_call(value: object) -> Invocation:
    call = dict(_object(value))
    name = call.pop("name", None)
    arguments = call.pop("arguments" if "arguments" in call else "parameters", {})
    if not isinstance(name, str) or call.keys() - {"type", "id"}:
        raise ValueError("not a call")
    return name, _object(from_json(arguments) if isinstance(arguments, str) else arguments)


def _object(value: object) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value


def _whole(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (found := pattern.fullmatch(text)):
        raise ValueError("not a call")
    return found.groups("")


def _series(pattern: re.Pattern[str], text: str) -> Iterator[tuple[str, ...]]:
    """Matches that follow each other, with nothing but white space after the last."""
    at = 0
    while found := pattern.match(text, at):
        yield found.groups("")
        at = found.end()
    if text[at:].strip():
        raise ValueError("stray text in a call")
