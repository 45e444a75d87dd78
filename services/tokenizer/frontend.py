"""What route handlers work with."""

import asyncio
from dataclasses import dataclass

from aiohttp import web

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.protocol.control import Capacity
from outrider.protocol.settings import Settings
from outrider.tokenizer.engine import Engine
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.forms import Forms
from outrider.tokenizer.jobs import JobMaker
from outrider.tokenizer.observing.history import History
from outrider.tokenizer.prompts import Prompts
from outrider.tokenizer.sharing import Shares


@dataclass(frozen=True, slots=True)
class Frontend:
    settings: Settings
    rank: int
    capacity: Capacity
    max_tokens: int  # Of one request: the context, or the KV pool if that is smaller.
    started_at: int
    engine: Engine
    vocabulary: Vocabulary
    prompts: Prompts
    forms: Forms
    maker: JobMaker
    shares: Shares
    history: History


FRONTEND = web.AppKey("frontend", asyncio.Future[Frontend])


def frontend(request: web.Request) -> Frontend:
    if not (ready := request.app[FRONTEND]).done():
        raise ApiError(503, "the model is still loading")
    return ready.result()
