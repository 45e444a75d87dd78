"""The tokenizer process: an aiohttp server on uvloop."""

import asyncio
import logging
import math
import resource
import signal
import threading
import time
from contextlib import suppress

import structlog
import uvloop
from aiohttp import web

from outrider.checkpoint.matching import end_tokens
from outrider.checkpoint.vocabulary import Vocabulary
from outrider.launch.contract import ServiceContext
from outrider.launch.pulse import Pulse
from outrider.markup.grammars import Grammars
from outrider.markup.probing import unreadable_calls
from outrider.protocol.status import BEAT_S
from outrider.tokenizer import errors
from outrider.tokenizer.application import application
from outrider.tokenizer.connections import WaitingConnections
from outrider.tokenizer.control_tokens import chat_format
from outrider.tokenizer.doors import Door
from outrider.tokenizer.engine import Engine, wait_for
from outrider.tokenizer.forms import Forms
from outrider.tokenizer.frontend import FRONTEND, Frontend
from outrider.tokenizer.jobs import JobMaker
from outrider.tokenizer.observing.history import History
from outrider.tokenizer.observing.observer import Observer
from outrider.tokenizer.prompts import Prompts
from outrider.tokenizer.root_path import strip_root_path
from outrider.tokenizer.sharing import Shares

PARTING_S = 0.3

log = structlog.get_logger()


def run(context: ServiceContext) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The usual 1,024 descriptors are too few for clients.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_serve(context))


async def _serve(context: ServiceContext) -> None:
    settings = context.settings
    logging.getLogger("aiohttp.server").addFilter(errors.without_request_bytes)
    vocabulary = Vocabulary(context.tokenizer_source)
    observer = Observer(settings, vocabulary, context.draining)
    engine = Engine(context, settings.agreed() | vocabulary.agreed, observer.tallies)
    app = application(context, observer)
    loading = app[FRONTEND] = asyncio.create_task(_load_frontend(context, vocabulary, engine))
    # Cancelling a handler when its client leaves is what frees the request.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    assert runner.server
    if settings.root_path:
        strip_root_path(runner.server, settings.root_path)
    tls, waiting = context.launch.tls.context(), WaitingConnections()
    doors = [Door(listener, runner.server, tls, waiting) for listener in context.launch.listeners]
    stop = asyncio.create_task(_drain(context, observer, runner.server))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.cancel)
    tasks = [asyncio.create_task(job) for job in (_work(context, loading), engine.keep_linked())]
    ended, _ = await asyncio.wait([stop, engine.broken, *tasks], return_when="FIRST_COMPLETED")
    engine.fail_all(errors.STOPPING, 500)
    for door in doors:
        door.close()
    await runner.cleanup()
    with suppress(errors.ApiError, TimeoutError):
        if loading.done() and not engine.broken.done():
            await asyncio.wait_for(engine.status(), PARTING_S)  # It leaves its last counts.
    observer.tracer.close()
    for fault in ended - {stop}:
        fault.result()


async def _drain(context: ServiceContext, observer: Observer, server: web.Server) -> None:
    """The launcher keeps the deadline."""
    loop, told = asyncio.get_running_loop(), asyncio.Event()

    def listen() -> None:
        context.draining.wait()
        loop.call_soon_threadsafe(told.set)

    threading.Thread(target=listen, daemon=True).start()
    await told.wait()
    log.info("Finishing requests before stopping", requests=observer.open_visits)
    await wait_for(lambda: not observer.open_visits and not _has_unsent(server), math.inf)


def _has_unsent(server: web.Server) -> bool:
    """A large answer outlasts its handler, if the client is slow."""
    return any(c.transport and c.transport.get_write_buffer_size() for c in server.connections)


async def _work(context: ServiceContext, loading: asyncio.Future[Frontend]) -> None:
    """It ends only by a fault."""
    while not (await asyncio.wait([loading], timeout=BEAT_S))[0]:
        context.pulse.due()  # It waits for the workers, which is no hang.
    front = await loading
    context.started()
    await asyncio.gather(
        _beat(front.engine, context.pulse), _keep_history(front), front.engine.prefills.watch()
    )


async def _beat(engine: Engine, pulse: Pulse) -> None:
    while True:
        for beat in pulse.due():
            engine.send(beat)
        engine.give_up_if_due()
        await asyncio.sleep(BEAT_S)


async def _keep_history(front: Frontend) -> None:
    """Asking for the status also leaves this tokenizer's counts with the scheduler."""
    while True:
        with suppress(errors.ApiError):
            front.history.add(await front.engine.status())
        await asyncio.sleep(BEAT_S)


async def _load_frontend(
    context: ServiceContext, vocabulary: Vocabulary, engine: Engine
) -> Frontend:
    settings, rank = context.settings, context.process.rank
    chats, template = chat_format(settings, vocabulary), settings.chat_template
    probes = template and rank == 0 and not context.restarts  # One warning is enough.
    if probes and (reason := unreadable_calls(chats, template, settings.tool_call_parser)):
        log.warning("Tool calls may not be parsed", reason=reason)
    capacity = await engine.capacity
    await engine.detokenizers.first.wait()
    pool_tokens = capacity.cache_groups.full.pages * settings.page_size
    max_tokens = min(settings.context_length, pool_tokens)
    prompts = Prompts(vocabulary, settings.model.vocab_size, max_tokens)
    forms = Forms(prompts, chats, Grammars(vocabulary))
    stream = rank + (context.restarts << 32)  # Tokenizers must not draw the same seeds.
    maker = JobMaker(settings, stream, prompts, end_tokens(settings, vocabulary), max_tokens)
    shares = Shares(settings.topology.dp_groups, settings.schedule_low_priority_values_first)
    parts = engine, vocabulary, prompts, forms, maker, shares, History()
    return Frontend(settings, rank, capacity, max_tokens, int(time.time()), *parts)
