"""The aiohttp application: the table of routes, behind its middlewares."""

import asyncio
from itertools import product

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from outrider.launch.contract import ServiceContext
from outrider.protocol.settings import PrefillMode
from outrider.tokenizer import access, errors
from outrider.tokenizer.bodies import MAX_BODY_BYTES
from outrider.tokenizer.frontend import FRONTEND
from outrider.tokenizer.handover import terms
from outrider.tokenizer.observing.observer import Observer
from outrider.tokenizer.routes import openapi
from outrider.tokenizer.routes.prefill import PrefillRoutes
from outrider.tokenizer.routes.table import Kind, routes

NEVER_HELD = "/live", "/ready"


def application(context: ServiceContext, observer: Observer) -> web.Application:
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
