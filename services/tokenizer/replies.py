"""JSON or server-sent events out. A large reply is made only as fast as its client reads."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from itertools import chain

import msgspec
from aiohttp import web

from outrider.tokenizer.bodies import Json
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.lazy_json import encode_in_chunks

WRITE_BYTES = 1 << 16  # Other requests get a turn after so many.


def json_reply(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


async def lazy_json_reply(request: web.Request, content: object) -> web.StreamResponse:
    """For content that may be large. Then it has no Content-Length, and is sent in chunks."""
    writes = _gathered(encode_in_chunks(content))
    if len(first := next(writes)) < WRITE_BYTES:
        return web.Response(body=first, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    await _write(request, response, chain([first], writes))
    await response.write_eof()
    return response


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
        await _write(request, response, _event(first, named))
        async for event in events:
            await _write(request, response, _event(event, named))
    except ApiError as error:
        await _write(request, response, _event({"type": "error"} | error.body(request.path), named))
    await response.write_eof(b"" if named else b"data: [DONE]\n\n")
    return response


async def _write(
    request: web.Request, response: web.StreamResponse, writes: Iterator[bytes]
) -> None:
    try:
        for data in writes:
            await response.write(data)  # It waits while the client is behind.
            if len(data) >= WRITE_BYTES:
                await asyncio.sleep(0)
    except ApiError as error:  # Within a JSON text, only a cut connection can tell the client.
        if request.transport:
            request.transport.abort()
        raise ConnectionAbortedError(str(error)) from None


def _gathered(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The same bytes, `WRITE_BYTES` or more at a time until the last."""
    held: list[bytes] = []
    size = 0
    for chunk in chunks:
        held.append(chunk)
        if (size := size + len(chunk)) >= WRITE_BYTES:
            yield b"".join(held)
            held, size = [], 0
    if size:
        yield b"".join(held)


def _event(content: Json, named: bool) -> Iterator[bytes]:
    start = b"event: %s\ndata: " % content["type"].encode() if named else b"data: "
    return map(_on_one_line, _gathered(chain([start], encode_in_chunks(content), [b"\n\n"])))


def _on_one_line(data: bytes) -> bytes:
    if not data.isascii():  # Some clients split lines on these as well.
        for separator in "\u0085\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data
