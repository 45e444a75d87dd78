"""Splitting an answer into content and calls.

Each character is scanned once to find where its block ends, and the block is then read once. A
block that is broken, unfinished or calls an unknown tool is content, exactly as it was written.
"""

import re
from collections.abc import Iterator

from outrider.markup.scanning import Markers
from outrider.markup.syntaxes import Syntax, Types
from outrider.markup.values import to_json
from outrider.protocol.markup import Call, Content, Part

_VISIBLE = re.compile(r"\S")
_IN_JSON_STRING = Markers('"', "\\\\", '\\"', "\n")  # No valid string spans lines.


class CallSplitter:
    """White space before a call is dropped, and after it unless it parts two pieces of content."""

    def __init__(self, syntax: Syntax, types: Types) -> None:
        self._syntax, self._types = syntax, types
        self._bare = syntax.bare
        opening_quote, closing_quote = syntax.quotes
        self._openers = syntax.opener, *syntax.other_openers
        self._in_text = Markers(*self._openers)
        reopeners = () if self._bare else self._openers
        brackets = (syntax.bracket,) if syntax.bracket else ()
        self._in_block = Markers(*reopeners, *brackets, syntax.closer, opening_quote)
        self._in_value = _IN_JSON_STRING if closing_quote == '"' else Markers(closing_quote)
        self._markers = self._in_text
        self._held = ""  # It may be the start of a marker.
        self._blank: list[str] = []
        self._block: list[str] = []
        self._depth = 0
        self._after_call = self._has_content = False

    def feed(self, piece: str, last: bool) -> Iterator[Part]:
        text, at = self._held + piece, 0
        while True:
            start, marker = self._find(text, at)
            end = len(text) if last and not marker else start
            if self._block:
                self._block.append(text[at:end])
            else:
                yield from self._content(text[at:end])
            at = end + len(marker)
            if not marker:
                break
            yield from self._pass(marker)
        self._held = text[at:]
        if last:
            yield from self._content(self._take_block())
            if (blank := "".join(self._blank)) and not self._after_call:
                yield Content(blank)

    def _find(self, text: str, at: int) -> tuple[int, str]:
        if self._bare and not self._block and (self._after_call or not self._has_content):
            first = _VISIBLE.search(text, at)
            if first and first[0] in ("{;" if self._after_call else "{"):
                return first.start(), first[0]
        return self._markers.find(text, at)

    def _pass(self, marker: str) -> Iterator[Part]:
        if self._markers is self._in_value:
            self._block.append(marker)
            if not marker.startswith("\\"):
                self._markers = self._in_block
        elif marker == self._syntax.closer:
            self._block.append(marker)
            self._depth -= 1
            if self._depth <= 0:
                yield from self._close(self._take_block())
        else:
            if marker in self._openers and not self._follows_opener(marker):
                yield from self._content(self._take_block())  # An earlier one was only mentioned.
            self._block.append(marker)
            self._depth += marker == self._syntax.bracket
            self._markers = self._in_value if marker == self._syntax.quotes[0] else self._in_block

    def _follows_opener(self, marker: str) -> bool:
        syntax = self._syntax
        return marker in syntax.other_openers and "".join(self._block).rstrip() == syntax.opener

    def _take_block(self) -> str:
        block = "".join(self._block)
        self._block, self._depth, self._markers = [], 0, self._in_text
        return block

    def _close(self, block: str) -> Iterator[Part]:
        try:
            calls = self._syntax.read(block, self._types)
        except ValueError:
            calls = []
        if calls and all(name in self._types for name, _ in calls):
            self._blank, self._after_call = [], True
            yield from (Call(name, to_json(arguments)) for name, arguments in calls)
        else:
            yield from self._content(block)

    def _content(self, text: str) -> Iterator[Part]:
        if visible := text.rstrip():
            content = "".join(self._blank) + visible
            yield Content(
                content.lstrip() if self._after_call and not self._has_content else content
            )
            self._blank, self._after_call, self._has_content = [], False, True
        if len(visible) < len(text):
            self._blank.append(text[len(visible) :])
