"""Limits on the memory that large request bodies take together. Those that do not fit wait."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

READING_BYTES = 64 << 20
DECODED_BYTES = 192 << 20
MAX_DECODED_BYTES = 48 << 20  # Of one body, unless the context needs more.
_BYTES_PER_TOKEN = 160  # Sixteen characters, at the most that one is counted for.


class MemoryBudget:
    """Lends bytes, in the order of asking."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._line = asyncio.Lock()
        self._returned = asyncio.Event()

    @asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[None]:
        assert size <= self._size
        async with self._line:
            while size > self._free:
                self._returned.clear()
                await self._returned.wait()
            self._free -= size
        try:
            yield
        finally:
            self._free += size
            self._returned.set()


@dataclass(frozen=True, slots=True)
class BodyBudgets:
    """A request takes from the first before the second, and never the reverse."""

    max_decoded_bytes: int
    reading: MemoryBudget = field(default_factory=lambda: MemoryBudget(READING_BYTES))
    decoded: MemoryBudget = field(default_factory=lambda: MemoryBudget(DECODED_BYTES))

    @staticmethod
    def for_context(tokens: int) -> "BodyBudgets":
        return BodyBudgets(min(max(MAX_DECODED_BYTES, tokens * _BYTES_PER_TOKEN), DECODED_BYTES))


BODY_BUDGETS = web.AppKey("body_budgets", BodyBudgets)
RESERVATIONS = web.RequestKey("reservations", AsyncExitStack)


@web.middleware
async def hold_reservations(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A handler keeps its decoded body until it returns, and so its reservation too."""
    async with AsyncExitStack() as request[RESERVATIONS]:
        return await handler(request)
