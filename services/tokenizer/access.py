"""`--api-key` and `--allowed-origins`. A route is guarded unless its entry says otherwise."""

import hmac
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.routes import dashboard


def guard(api_key: str, open_paths: Collection[str]) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
        offers = token * (scheme.lower() == "bearer"), request.headers.get("X-Api-Key", "")
        given = (offer.strip().encode(errors="backslashreplace") for offer in offers)
        if request.path in open_paths or any(
            hmac.compare_digest(g, api_key.encode()) for g in given
        ):
            return await handler(request)
        if request.path == dashboard.PATH:  # The bare page holds no data, and asks for the key.
            return dashboard.bare_page(401, {"WWW-Authenticate": "Bearer"})
        message = "Unauthorized: send the API key as a bearer token, or in x-api-key"
        raise ApiError(401, message, code="invalid_api_key")

    return check


class CrossOrigin:
    """Other sites' pages may use the model, but never read the routes that run the server."""

    def __init__(self, origins: Collection[str], paths: Collection[str]) -> None:
        self._origins = origins
        self._paths = paths

    def preflights(self) -> Middleware:
        @web.middleware
        async def answer(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.method != "OPTIONS" or "Origin" not in request.headers:
                return await handler(request)
            if not self._allows(request):  # Browsers send no key with it.
                raise ApiError(403, "this origin may not call this route (--allowed-origins)")
            asked = request.headers.get("Access-Control-Request-Headers", "")
            headers = {
                "Access-Control-Allow-Methods": "GET, POST, PUT",
                "Access-Control-Allow-Headers": asked * (asked.isascii() and asked.isprintable()),
                "Access-Control-Max-Age": "600",
            }
            return web.Response(status=204, headers=headers)

        return answer

    async def mark(self, request: web.Request, response: web.StreamResponse) -> None:
        if "Origin" in request.headers and self._allows(request):
            anyone = "*" in self._origins
            response.headers["Access-Control-Allow-Origin"] = (
                "*" if anyone else request.headers["Origin"]
            )
            response.headers["Access-Control-Expose-Headers"] = "Retry-After"
            response.headers["Vary"] = "Origin"

    def _allows(self, request: web.Request) -> bool:
        known = "*" in self._origins or request.headers["Origin"].lower() in self._origins
        return known and (request.path in self._paths or request.path.startswith("/v1/models/"))
