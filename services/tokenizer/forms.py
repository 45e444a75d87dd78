"""From a conversation and a shape to a prompt and the form of its output, off the event loop."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from outrider.markup.chats import Chat, ChatFormat, Rendered
from outrider.markup.errors import Rejected
from outrider.markup.grammars import Grammars
from outrider.markup.shapes import Free, Shape
from outrider.protocol.base import Int32
from outrider.protocol.markup import Markup
from outrider.tokenizer.errors import invalid
from outrider.tokenizer.jobs import Form
from outrider.tokenizer.prompts import Prompts
from outrider.tokenizer.shapes import check_size

INLINE_MESSAGES = 32


@dataclass(frozen=True, slots=True)
class Conversation:
    """What the chat dialects translate into."""

    chat: Chat
    field: str  # Where the request had its messages.
    add_special_tokens: bool
    include_reasoning: bool


class Forms:
    def __init__(self, prompts: Prompts, chats: ChatFormat, grammars: Grammars) -> None:
        self.chats = chats
        self._prompts = prompts
        self._grammars = grammars
        # Apart from the prompts' threads, so that no schema holds up a long prompt.
        self._thread = ThreadPoolExecutor(1, "grammar")

    async def count(self, conversation: Conversation) -> list[int]:
        """Its tokens, whether or not they fit."""
        text = (await self._render(conversation)).text
        details = conversation.field, conversation.add_special_tokens
        return (await self._prompts.encode([text], *details))[0]

    async def of_chat(
        self, conversation: Conversation, shape: tuple[str, Shape]
    ) -> tuple[Int32, Form]:
        chat, field = conversation.chat, conversation.field
        strict = any(function.strict for function in chat.callable)
        if constrained := strict or chat.forces_call or shape[1] != Free():
            check_size("tools", [each.parameters for each in chat.callable if each.strict])
        rendered = await self._render(conversation)
        tokens = await self._prompts.from_text(
            rendered.text, field, conversation.add_special_tokens
        )
        grammar = await self._grammar(shape, rendered.written, chat) if constrained else ""
        # A grammar's text is exact, and a continued message has had its first word.
        begins = not (grammar or chat.continue_final_message)
        hidden = not conversation.include_reasoning
        return tokens, Form(
            grammar,
            rendered.markup,
            one_call=not chat.parallel,
            hides_reasoning=hidden,
            reasoning=rendered.written.reasoning,
            drops_first_space=begins and self._prompts.drops_first_space,
        )

    async def of_text(self, shape: tuple[str, Shape], markup: Markup) -> Form:
        grammar = "" if shape[1] == Free() else await self._grammar(shape, markup, None)
        return Form(grammar, markup, reasoning=markup.reasoning)

    async def _render(self, conversation: Conversation) -> Rendered:
        chat = conversation.chat
        small = len(chat.messages) <= INLINE_MESSAGES and not chat.functions
        small = small and not any("tool_calls" in message for message in chat.messages)
        with _refusing({"messages": conversation.field}):
            return await self._prompts.run(small, lambda: self.chats.render(chat))

    async def _grammar(self, shape: tuple[str, Shape], markup: Markup, chat: Chat | None) -> str:
        with _refusing({"shape": shape[0]}):
            work = self._thread.submit(self._grammars.of, shape[1], markup, chat)
            return await asyncio.wrap_future(work)


@contextmanager
def _refusing(fields: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        raise invalid(fields.get(error.field, error.field), error.problem) from None
