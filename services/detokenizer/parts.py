"""One request's parts. The parser gets the client's text, with its hidden markers put back."""

from collections import deque

from outrider.markup.parsing import Parser, joined
from outrider.protocol.markup import Markup, Part


class Parts:
    def __init__(self, markup: Markup) -> None:
        self.reasoning_tokens = 0  # Its tags count.
        self._parser = Parser(markup)
        self._parts: list[Part] = []
        self._tokens = 0
        self._written = self._parsed = 0  # Characters. A possible stop string lies between.
        self._markers: deque[tuple[int, str]] = deque()  # By their place in the text.

    def count_token(self) -> None:
        self._tokens += 1
        self._feed("")

    def add(self, written_chars: int, released: str) -> None:
        self._written += written_chars
        end = self._parsed + len(released)
        while self._markers and self._markers[0][0] <= end:
            place, marker = self._markers.popleft()
            cut, self._parsed = place - self._parsed, place
            self._feed(released[:cut] + marker)
            released = released[cut:]
        self._parsed = end
        self._feed(released)

    def add_hidden(self, token: str) -> None:
        if token in self._parser.tokens:
            self._markers.append((self._written, token))
            self.add(0, "")

    def finish(self, released: str) -> None:
        self.add(0, released)
        self._parts += self._parser.feed("", last=True)

    def take(self) -> tuple[Part, ...]:
        parts, self._parts = self._parts, []
        return joined(parts)

    def _feed(self, text: str) -> None:
        reasoning = self._parser.reasoning
        answering = reasoning.answering
        if text:
            self._parts += self._parser.feed(text)
        if reasoning.reasoned and not answering:
            self.reasoning_tokens = self._tokens
