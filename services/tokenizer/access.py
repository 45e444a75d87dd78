"""`--api-key`. Routes are guarded unless they are named here, so a new one cannot be forgotten."""

import hmac

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.routes import dashboard

OPEN_PATHS = "/health", "/metrics"


def guard(api_key: str) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
        given = token.strip().encode(errors="backslashreplace") * (scheme.lower() == "bearer")
        if request.path in OPEN_PATHS or hmac.compare_digest(given, api_key.encode()):
            return await handler(request)
        if request.path == dashboard.PATH:  # The bare page holds no data, and asks for the key.
            return dashboard.bare_page(401, {"WWW-Authenticate": "Bearer"})
        raise ApiError(
            401, "Unauthorized: send the API key as a bearer token", code="invalid_api_key"
        )

    return check
