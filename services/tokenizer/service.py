"""The tokenizer process: an aiohttp server on uvloop."""

import asyncio
import json
import logging
import math
import resource
import signal
import socket
import ssl
import threading
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import structlog
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from outrider.checkpoint.generation import special_tokens
from outrider.checkpoint.matching import end_tokens
from outrider.checkpoint.vocabulary import Vocabulary
from outrider.launch.contract import ServiceContext
from outrider.launch.pulse import Pulse
from outrider.markup.chats import ChatFormat
from outrider.markup.grammars import Grammars
from outrider.protocol.settings import PrefillMode
from outrider.protocol.status import BEAT_S
from outrider.tokenizer import access, errors
from outrider.tokenizer.bodies import MAX_BODY_BYTES
from outrider.tokenizer.engine import Engine, wait_for
from outrider.tokenizer.forms import Forms
from outrider.tokenizer.frontend import FRONTEND, Frontend
from outrider.tokenizer.handover import terms
from outrider.tokenizer.jobs import JobMaker
from outrider.tokenizer.observing.history import History
from outrider.tokenizer.observing.observer import Observer
from outrider.tokenizer.prompts import Prompts
from outrider.tokenizer.routes import openapi
from outrider.tokenizer.routes.prefill import PrefillRoutes
from outrider.tokenizer.routes.table import Kind, routes
from outrider.tokenizer.sharing import Shares

PARTING_S = 0.3
NEVER_HELD = "/live", "/ready"
SPARE_DESCRIPTORS = 64  # Clients never get these, which links and files need.
NO_DESCRIPTORS = "the server has too many connections (ulimit -n); try again"

log = structlog.get_logger()


def run(context: ServiceContext) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The usual 1,024 descriptors are too few for clients.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_serve(context))


async def _serve(context: ServiceContext) -> None:
    settings = context.settings
    logging.getLogger("aiohttp.server").addFilter(errors.without_request_bytes)
    vocabulary = Vocabulary(Path(settings.tokenizer_folder))
    observer = Observer(settings, vocabulary, context.draining)
    engine = Engine(context, settings.agreed() | vocabulary.agreed, observer.tallies)
    app = _application(context, observer)
    loading = app[FRONTEND] = asyncio.create_task(_load_frontend(context, vocabulary, engine))
    # Cancelling a handler when its client leaves is what frees the request.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    assert runner.server
    tls = context.launch.tls.context()
    doors = [_Door(descriptor, runner.server, tls) for descriptor in context.launch.listeners]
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


class _Door:
    """Accepts connections while there are descriptors to spare, and turns the rest away."""

    def __init__(self, descriptor: int, server: web.Server, tls: ssl.SSLContext | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._server = server
        self._tls = tls
        self._opening: set[asyncio.Task[None]] = set()
        self._quiet_until = 0.0
        self._listener = socket.socket(fileno=descriptor)
        self._listener.setblocking(False)
        self._listener.listen(4096)
        self._watch()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _watch(self) -> None:
        if (descriptor := self._listener.fileno()) >= 0:
            self._loop.add_reader(descriptor, self._accept)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # Another tokenizer took it, or it has left.
            return
        except OSError as error:
            self._warn(str(error))
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(0.1, self._watch)
            return
        client.setblocking(False)
        most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= most <= client.fileno() + SPARE_DESCRIPTORS:  # It got the lowest that was free.
            self._turn_away(client)
        else:
            self._opening.add(task := asyncio.create_task(self._open(client)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        with suppress(OSError):  # A failed TLS handshake.
            await self._loop.connect_accepted_socket(self._server, client, ssl=self._tls)

    def _turn_away(self, client: socket.socket) -> None:
        self._warn(NO_DESCRIPTORS)
        body = json.dumps(errors.ApiError(503, NO_DESCRIPTORS).body(""))
        reply = (
            "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        )
        with client, suppress(OSError):
            if not self._tls:
                client.send(reply.encode())
                client.recv(1 << 16)  # Closing with a request unread would reset the connection.

    def _warn(self, reason: str) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + 60
            log.warning("Turning connections away", reason=reason)


def _application(context: ServiceContext, observer: Observer) -> web.Application:
    table = routes(context.settings)

    def paths(*kinds: Kind) -> set[str]:
        return {path for route in table if route.kind in kinds for path in route.paths.split()}

    origins = access.CrossOrigin(
        context.settings.allowed_origins, paths(Kind.GENERATES, Kind.INFORMS)
    )
    guards = [access.guard(key, paths(Kind.PROBE)) for key in [context.launch.api_key] if key]
    middlewares = [observer.counting(), errors.as_json, origins.preflights(), *guards]
    if context.restarts:
        middlewares.append(_once_loaded(context.settings.health_check_timeout))
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    app.on_response_prepare.append(origins.mark)
    for route in table:
        handler = (
            observer.observed(route.handler) if route.kind is Kind.GENERATES else route.handler
        )
        methods = route.methods.split() + ["HEAD"] * (route.methods == "GET")
        for path, method in product(route.paths.split(), methods):
            app.router.add_route(method, path, handler)
    app.router.add_get(openapi.PATH, openapi.route(table))
    if isinstance(context.settings.disaggregation, PrefillMode):
        for_decode = PrefillRoutes(context.launch.cluster_key)
        app.router.add_post(terms.HANDSHAKE_PATH, for_decode.handshake)
        app.router.add_post(terms.PREFILL_PATH, observer.observed(for_decode.prefill))
    return app


def _once_loaded(patience_s: float) -> Middleware:
    """Connections that have waited for a new tokenizer reach it before it has its links."""

    @web.middleware
    async def hold(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not (loading := request.app[FRONTEND]).done() and request.path not in NEVER_HELD:
            await asyncio.wait([loading], timeout=patience_s)
        return await handler(request)

    return hold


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
    names = special_tokens(Path(settings.tokenizer_folder))
    chats = ChatFormat(settings, vocabulary, names)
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
