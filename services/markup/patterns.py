"""Stop patterns. RE2 takes time in proportion to the text and the program, and both are bounded."""

from typing import Any

import re2

from outrider.markup.errors import Rejected

MAX_PATTERN_CHARS = 1024
MAX_INSTRUCTIONS = 4096


def compile_pattern(pattern: str) -> Any:
    """It searches UTF-8 bytes."""
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, 1 << 20
    return re2.compile(pattern.encode(), options)


def check_pattern(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise Rejected("stop_regex", f"a pattern has at most {MAX_PATTERN_CHARS} characters")
    try:
        compiled = compile_pattern(pattern)
    except UnicodeError:
        raise Rejected("stop_regex", "the pattern is not valid Unicode") from None
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise Rejected("stop_regex", f"not a pattern that RE2 takes: {reason}") from None
    if compiled.programsize > MAX_INSTRUCTIONS:
        raise Rejected("stop_regex", "the pattern is too large to search after every token")
    if compiled.search(b""):
        raise Rejected("stop_regex", "the pattern matches empty text")
