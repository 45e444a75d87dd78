"""The aiohttp application: the table of routes, behind its middlewares."""

import asyncio
from itertools import product

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from outrider.launch.contract import ServiceContext
from outrider.protocol.settings import PrefillMode
from outrider.tokenizer import access, errors, hosts
from outrider.tokenizer.body_budget import BODY_BUDGETS, BodyBudgets, hold_reservations
from outrider.tokenizer.connections import track_requests
from outrider.tokenizer.frontend import FRONTEND
from outrider.tokenizer.handover import terms
from outrider.tokenizer.kinds import Kind, RouteKinds
from outrider.tokenizer.observing.observer import Observer
from outrider.tokenizer.origins import OriginPolicy
from outrider.tokenizer.routes import openapi
from outrider.tokenizer.routes.prefill import PrefillRoutes
from outrider.tokenizer.routes.table import routes

NEVER_HELD = "/live", "/ready"


def application(context: ServiceContext, observer: Observer) -> web.Application:
    settings, launch = context.settings, context.launch
    table = routes(settings)
    kinds = RouteKinds({path: route.kind for route in table for path in route.paths.split()})
    origins = OriginPolicy(settings.allowed_origins, kinds)
    middlewares = [track_requests, observer.counting(), errors.as_json, hold_reservations]
    if hosts.is_checked(settings, launch.listeners):
        middlewares.append(hosts.host_check(settings))
    middlewares += origins.middleware(), access.key_check(kinds)
    if context.restarts:
        middlewares.append(_once_loaded(settings.health_check_timeout))
    app = web.Application(middlewares=middlewares)
    app[BODY_BUDGETS] = BodyBudgets.for_context(settings.context_length)
    app[access.API_KEYS] = access.ApiKeys(clients=launch.api_keys, admin=launch.admin_api_key)
    app.on_response_prepare.append(origins.add_headers)
    wrappers = {Kind.GENERATES: observer.observed, Kind.ADMINISTERS: access.as_admin_action}
    for route in table:
        wrap = wrappers.get(route.kind)
        handler = wrap(route.handler) if wrap else route.handler
        methods = route.methods.split() + ["HEAD"] * (route.methods == "GET")
        for path, method in product(route.paths.split(), methods):
            app.router.add_route(method, path, handler)
    app.router.add_get(openapi.PATH, openapi.route(table, settings.root_path))
    if isinstance(settings.disaggregation, PrefillMode):
        for_decode = PrefillRoutes(launch.cluster_key)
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
