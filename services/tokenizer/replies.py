"""JSON or server-sent events out."""

from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from outrider.tokenizer.bodies import Json
from outrider.tokenizer.errors import ApiError


def json_reply(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


async def event_stream(
    request: web.Request, events: AsyncIterator[Json], named: bool = False
) -> web.StreamResponse:
    """A `named` stream gives each event its `type` as a name, and has no [DONE].

    The headers wait for the first event, so that until then an error can have its own status.
    """
    first = await anext(events)
    response = web.StreamResponse(
        headers={
            "Content-Type": "text/event-stream; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
    )
    await response.prepare(request)
    try:
        await response.write(_event(first, named))
        async for event in events:
            await response.write(_event(event, named))
    except ApiError as error:
        await response.write(_event({"type": "error"} | error.body(request.path), named))
    await response.write_eof(b"" if named else b"data: [DONE]\n\n")
    return response


def _event(content: Json, named: bool) -> bytes:
    data = msgspec.json.encode(content)
    if not data.isascii():  # Some clients split lines on these as well.
        for separator in "\u0085\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    name = b"event: %s\n" % content["type"].encode() if named else b""
    return b"%sdata: %s\n\n" % (name, data)
