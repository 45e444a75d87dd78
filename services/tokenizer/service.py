"""The tokenizer process: an aiohttp server on uvloop."""

import asyncio
import signal
import socket
import time
from pathlib import Path

import uvloop
from aiohttp import web

from outrider.checkpoint.generation import special_tokens
from outrider.checkpoint.vocabulary import Vocabulary
from outrider.launch.contract import ServiceContext
from outrider.protocol.settings import Settings
from outrider.tokenizer import errors
from outrider.tokenizer.bodies import MAX_BODY_BYTES
from outrider.tokenizer.engine import Engine
from outrider.tokenizer.frontend import FRONTEND, Frontend
from outrider.tokenizer.jobs import JobMaker
from outrider.tokenizer.prompts import Prompts
from outrider.tokenizer.routes import chat, completions, control, experts, generate
from outrider.tokenizer.templates import ChatTemplate

ROUTES = (
    web.post("/v1/chat/completions", chat.create),
    web.post("/v1/completions", completions.create),
    web.post("/generate", generate.create),
    web.put("/generate", generate.create),
    web.get("/v1/models", control.models),
    web.get("/v1/models/{name:.+}", control.model),
    web.get("/health", control.health),
    web.get("/server_info", control.server_info),
    web.get("/get_server_info", control.server_info),
    web.get("/model_info", control.model_info),
    web.get("/get_model_info", control.model_info),
    web.get("/flush_cache", control.flush_cache, allow_head=False),
    web.post("/flush_cache", control.flush_cache),
    web.post("/abort_request", control.abort_request),
    web.get("/expert_load", experts.load),
    web.get("/expert_location", experts.location),
)


def run(context: ServiceContext) -> None:
    uvloop.run(_serve(context))


async def _serve(context: ServiceContext) -> None:
    engine = Engine(context)
    app = web.Application(middlewares=[errors.as_json], client_max_size=MAX_BODY_BYTES)
    app.add_routes(ROUTES)
    loading = app[FRONTEND] = asyncio.create_task(_load_frontend(context.settings, engine))
    # Cancelling a handler when its client leaves is what frees the request.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    for descriptor in context.listeners:
        await web.SockSite(runner, socket.socket(fileno=descriptor), backlog=4096).start()
    await loading
    stop = asyncio.get_running_loop().create_future()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.cancel)
    context.started()
    await asyncio.wait([stop, engine.broken], return_when=asyncio.FIRST_COMPLETED)
    engine.fail_all("the server is stopping")
    await runner.cleanup()
    if engine.broken.done():
        engine.broken.result()


async def _load_frontend(settings: Settings, engine: Engine) -> Frontend:
    folder = Path(settings.tokenizer_folder)
    vocabulary, names = Vocabulary(folder), special_tokens(folder)
    template = ChatTemplate(settings.chat_template, names)
    vocab_size = settings.model.vocab_size
    # Chat models often name their end-of-turn token only in the tokenizer's files.
    named = vocabulary.tokenizer.token_to_id(names.get("eos_token", ""))
    eos_ids = set(settings.eos_token_ids)
    if named is not None and named < vocab_size:
        eos_ids.add(named)

    capacity = await engine.capacity
    pool_tokens = capacity.cache_groups.full.pages * settings.page_size
    max_tokens = min(settings.context_length, pool_tokens)
    prompts = Prompts(vocabulary, template, vocab_size, max_tokens)
    maker = JobMaker(settings, prompts, sorted(eos_ids), max_tokens)
    started_at = int(time.time())
    return Frontend(settings, capacity, max_tokens, started_at, engine, vocabulary, prompts, maker)
