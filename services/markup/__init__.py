"""Chats, tool calls, reasoning and grammars: what the tokenizer and the detokenizer agree on."""

from outrider.markup.patterns import check_pattern

__all__ = ["check_pattern"]
