"""Giving a template the tools, earlier calls and results, or writing them in where it cannot."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from outrider.markup.descriptions import describe
from outrider.markup.errors import Rejected
from outrider.markup.syntaxes import Syntax
from outrider.markup.templates import ChatTemplate
from outrider.markup.values import to_json

Message = Mapping[str, Any]

_QUESTION = {"role": "user", "content": "?"}


class Tooling:
    """What a template can do is found by trying it."""

    def __init__(self, template: ChatTemplate, source: str, syntax: Syntax) -> None:
        self._template, self._syntax = template, syntax
        parameters = {"type": "object", "properties": {}}
        tool = _wrapped({"name": "probe_name", "description": "", "parameters": parameters})
        self._describes = "probe_name" in self._try([_QUESTION], [tool])
        self._wants_text = not self._shows(1, as_text=False)
        self._shows_one = self._shows(1, self._wants_text)
        self._shows_many = self._shows(2, self._wants_text)
        # Many templates print any role's name, whether or not the model has seen it.
        self._shows_results = re.search(r"""["']tool["']""", source) is not None

    def adapt(
        self, messages: Sequence[Message], functions: Sequence[Mapping[str, Any]]
    ) -> tuple[list[Message], list[Mapping[str, Any]] | None]:
        """The template's `messages` and `tools`."""
        adapted: list[Message] = []
        for role, run in groupby(messages, lambda message: message["role"]):
            if role == "tool" and not self._shows_results:
                adapted += self._as_messages([message["content"] for message in run])
            else:
                adapted += map(self._with_calls, run)
        tools = [_wrapped(function) for function in functions]
        if not tools or self._describes:
            return adapted, tools or None
        text = describe(functions, self._syntax)
        if adapted and adapted[0]["role"] == "system":
            text = _paragraphs(adapted.pop(0)["content"], text)
        return [{"role": "system", "content": text}, *adapted], None

    def _as_messages(self, results: Sequence[str]) -> list[Message]:
        if role := self._syntax.result_role:
            return [{"role": role, "content": result} for result in results]
        return [{"role": "user", "content": self._syntax.write_results(results)}]

    def _with_calls(self, message: Message) -> Message:
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        if not (calls := message.get("tool_calls")):
            return plain
        if self._shows_one if len(calls) == 1 else self._shows_many:
            return plain | {"tool_calls": [_as_text(c) if self._wants_text else c for c in calls]}
        pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        return plain | {"content": _paragraphs(plain["content"], self._syntax.write(pairs))}

    def _shows(self, count: int, as_text: bool) -> bool:
        function = {"name": "probe_name", "arguments": {"key": "probe_value"}}
        call = {"id": "123456789", **_wrapped(function)}
        calls = [_as_text(call) if as_text else call] * count
        text = self._try([_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}])
        garbled = "'probe_value'" in text or '\\"probe_value' in text
        return text.count("probe_value") >= count and not garbled

    def _try(self, messages: Sequence[Message], tools: Sequence[object] = ()) -> str:
        try:
            return self._template.render(messages, {"tools": tools or None})
        except Rejected:
            return ""


def _wrapped(function: Mapping[str, Any]) -> Mapping[str, Any]:
    return {"type": "function", "function": function}


def _as_text(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": to_json(function["arguments"])}}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
