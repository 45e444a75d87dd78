"""From an output's text to its parts. Where the pieces end changes only when the parts come."""

from collections.abc import Iterable
from itertools import groupby

from outrider.markup.calls import CallReader
from outrider.markup.json_calls import DeepSeekV3Reader, GraniteReader, HermesReader, LlamaReader
from outrider.markup.pythonic_calls import PythonicReader
from outrider.markup.reasoning import ReasoningSplitter
from outrider.markup.sinks import AnswerSink, ReasoningSink
from outrider.markup.syntaxes import END_THINK, THINK, syntax_of
from outrider.markup.tagged_calls import DsmlReader, GlmReader, MimoReader
from outrider.protocol.markup import (
    CallArguments,
    Content,
    Markup,
    Part,
    Reasoning,
    ToolsName,
)

READERS: dict[ToolsName, type[CallReader]] = {
    "hermes": HermesReader,
    "llama": LlamaReader,
    "mimo": MimoReader,
    "glm": GlmReader,
    "deepseek_v3": DeepSeekV3Reader,
    "deepseek_v32": DsmlReader,
    "granite": GraniteReader,
    "pythonic": PythonicReader,
}


_Text = Reasoning | Content | CallArguments


class Parser:
    def __init__(self, markup: Markup) -> None:
        self._reasoning = ReasoningSplitter(markup.reasoning)
        self.tokens = set() if markup.reasoning == "none" else {THINK, END_THINK}  # Its markers.
        self.closers: tuple[str, ...] = ()  # Those that end a call.
        self._calls: _Calls | None = None
        if markup.tools_name != "none":
            self._calls = _Calls(markup)
            self.tokens.update(syntax_of(markup.tools_name).tokens)
            self.closers = READERS[markup.tools_name].closers

    def feed(self, piece: str) -> list[Part]:
        return self._split(piece, last=False)

    def finish(self, cut_off: bool) -> list[Part]:
        """Ends the output. `cut_off`: the model had not ended its turn."""
        parts = self._split("", last=True)
        return parts + self._calls.finish(cut_off) if self._calls else parts

    def _split(self, piece: str, last: bool) -> list[Part]:
        reasoning, answer = self._reasoning.feed(piece, last)
        if self._calls:
            return self._calls.feed(reasoning, answer)
        parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
        return [*parts, Content(answer)] if answer else parts


class _Calls:
    """Finds the calls of the answer, or those that end the reasoning if no answer follows."""

    def __init__(self, markup: Markup) -> None:
        self._parts: list[Part] = []
        self._thoughts, self._answer = ReasoningSink(self._parts), AnswerSink(self._parts)
        reader = READERS[markup.tools_name]
        self._in_reasoning = reader(markup.tools, self._thoughts)
        self._in_answer = reader(markup.tools, self._answer)
        self._answered = False

    def feed(self, reasoning: str, answer: str) -> list[Part]:
        self._in_reasoning.feed(reasoning)
        if not self._answered and answer.strip():
            self._answered = True
            self._end_reasoning(turn_ended=False)
        self._in_answer.feed(answer)
        return self._take()

    def finish(self, cut_off: bool) -> list[Part]:
        called = not self._answered and self._end_reasoning(turn_ended=not cut_off)
        self._in_answer.finish(cut_off)
        if not called:
            self._answer.finish()
        return self._take()

    def _end_reasoning(self, turn_ended: bool) -> bool:
        self._in_reasoning.finish(cut_off=not turn_ended)
        return self._thoughts.finish(turn_ended)

    def _take(self) -> list[Part]:
        parts = self._parts.copy()
        self._parts.clear()
        return parts


def joined(parts: Iterable[Part]) -> tuple[Part, ...]:
    """With neighbouring texts of one kind made one."""
    whole: list[Part] = []
    for kind, run in groupby(parts, type):
        if issubclass(kind, _Text):
            whole.append(kind("".join(part.text for part in run if isinstance(part, _Text))))
        else:
            whole += run
    return tuple(whole)
