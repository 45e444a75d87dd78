"""Finding stop strings and patterns in text that arrives in pieces."""

from collections.abc import Sequence

from outrider.markup.patterns import compile_pattern

WINDOW_BYTES = 512  # How far before the latest piece a pattern's match may start.


class StopStrings:
    """Holds back any text that might be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str | None]:
        """The text that is now safe to send, and the stop string if one has ended the output.

        The stop that is complete first wins, so the answer does not depend on where pieces end.
        """
        if not self._stops:
            return piece, None
        text, self._held = self._held + piece, ""
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            end, start, stop = min(found)
            return text[: end if self._keep_stop else start], stop
        safe = min(_partial_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


class StopPatterns:
    """Holds nothing back, since a match stays in the text."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [compile_pattern(pattern) for pattern in patterns]
        self._tail = b""

    def feed(self, piece: str) -> tuple[str, str | None]:
        """The piece up to the end of the match that ends first, and that match if there is one."""
        if not (self._patterns and piece):
            return piece, None
        tail, text = self._tail, self._tail + piece.encode()
        self._tail = text[-WINDOW_BYTES - 1 :]
        first = int(len(tail) > WINDOW_BYTES)  # One byte more is context, for ^ and \b.
        matches = (pattern.search(text, first) for pattern in self._patterns)
        if not (spans := [(match.end(), match.start()) for match in matches if match]):
            return piece, None
        end, start = min(spans)
        return text[len(tail) : end].decode(errors="ignore"), text[start:end].decode(
            errors="ignore"
        )


def _partial_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
