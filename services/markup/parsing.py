"""From an output's text to its parts. Where the pieces end changes only when the parts come."""

from collections.abc import Iterable
from itertools import groupby

from outrider.markup.calls import CallSplitter
from outrider.markup.reasoning import ReasoningSplitter
from outrider.markup.syntaxes import END_THINK, THINK, syntax_of
from outrider.protocol.markup import Call, Content, Markup, Part, Reasoning


class Parser:
    def __init__(self, markup: Markup) -> None:
        self._reasoning = ReasoningSplitter(markup.reasoning)
        self.tokens = set() if markup.reasoning == "none" else {THINK, END_THINK}  # Its markers.
        self._calls: CallSplitter | None = None
        if markup.tools_name != "none":
            syntax = syntax_of(markup.tools_name)
            self._calls = CallSplitter(syntax, {tool.name: tool.types for tool in markup.tools})
            self.tokens.update(syntax.tokens)

    def feed(self, piece: str, last: bool = False) -> list[Part]:
        reasoning, answer = self._reasoning.feed(piece, last)
        parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
        if self._calls:
            parts += self._calls.feed(answer, last)
        elif answer:
            parts.append(Content(answer))
        return parts


def joined(parts: Iterable[Part]) -> tuple[Part, ...]:
    """With neighbouring texts of one kind made one."""
    whole: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is Call:
            whole += run
        else:
            text = "".join(part.text for part in run if isinstance(part, Reasoning | Content))
            whole.append(Reasoning(text) if kind is Reasoning else Content(text))
    return tuple(whole)
