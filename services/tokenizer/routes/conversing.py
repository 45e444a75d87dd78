"""What the three chat dialects have in common."""

import asyncio
import time
from collections.abc import AsyncIterator, Container, Sequence
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from outrider.markup.chats import Chat, Function, Named
from outrider.tokenizer.bodies import Json
from outrider.tokenizer.errors import invalid
from outrider.tokenizer.fields import note_passed_over

MAX_MESSAGES = 8192
MAX_PARTS = 1024  # Of one message.
MAX_TOOLS = 1024
MAX_ARGUMENT_MARKS = 1 << 18  # Commas and opening brackets, in all the calls' texts.
_TURN_S = 0.002

T = TypeVar("T")
ToolName = Annotated[str, Meta(min_length=1, max_length=256)]


class TemplateFields(Struct, kw_only=True):
    chat_template_kwargs: Json = {}
    separate_reasoning: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False


async def numbered(items: Sequence[T], field: str) -> AsyncIterator[tuple[str, T]]:
    """Each with its path. A long history must not hold up other streams."""
    due = time.monotonic() + _TURN_S
    for index, item in enumerate(items):
        yield f"{field}[{index}]", item
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + _TURN_S


def role_of(given: str, roles: Sequence[str], path: str) -> str:
    if (role := given.lower()) not in roles:
        raise invalid(f"{path}.role", f"expected one of {', '.join(roles)}")
    return "system" if role == "developer" else role


def is_hosted(tool: Json, known: Container[str]) -> bool:
    """Whether the tool is one that only its API's own servers define, such as a web search.

    One that has a name and a schema is a function with a wrong type, and is refused as such.
    """
    kind = tool.get("type")
    if not isinstance(kind, str) or not kind or kind.lower() in known:
        return False
    if "function" in tool or ("name" in tool and tool.keys() & {"parameters", "input_schema"}):
        return False
    note_passed_over("tools", "hosted tools are left out, since this server runs none")
    return True


def chat_of(
    messages: Sequence[Json],
    functions: Sequence[Function],
    choice: str | Named,
    template: TemplateFields,
    *,
    parallel: bool,
    effort: str = "",
    thinking: bool | None = None,
    add_generation_prompt: bool = True,
    continues: bool = False,
) -> Chat:
    chosen: Any = choice if isinstance(choice, Named) else choice.lower()
    if not isinstance(choice, Named) and chosen not in ("auto", "none", "required"):
        raise invalid("tool_choice", "expected auto, none, required or a function")
    return Chat(
        messages=tuple(messages),
        functions=tuple(functions),
        choice=chosen,
        parallel=parallel,
        thinking=effort.lower() != "none" if effort else thinking,
        variables=({"reasoning_effort": effort} if effort else {}) | template.chat_template_kwargs,
        add_generation_prompt=add_generation_prompt and not continues,
        continue_final_message=continues,
        separate_reasoning=template.separate_reasoning,
    )
