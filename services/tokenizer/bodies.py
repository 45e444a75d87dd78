"""JSON in, and JSON or server-sent events out."""

import codecs
import re
from collections.abc import AsyncIterable, Mapping
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from outrider.checkpoint.files import without_nulls
from outrider.tokenizer.errors import ApiError, invalid

MAX_BODY_BYTES = 16 << 20  # After decompression.

_ADVICE = dict.fromkeys(
    ("bootstrap_room", "kv_transfer_params"),
    "is for an outside router, and none is needed: send requests to an instance started with "
    "--disaggregation-mode decode --prefill-url URL",
)

T = TypeVar("T")
Json = dict[str, Any]


async def read_object(request: web.Request) -> Json:
    """The body's fields. One that is null counts as left out."""
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        fields = msgspec.json.decode((await request.read()).removeprefix(codecs.BOM_UTF8))
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise ApiError(400, "the body is cut short, or is not in its Content-Encoding") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise ApiError(400, "the body's JSON is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return without_nulls(fields)


def typed(value: object, kind: type[T], path: str = "") -> T:
    """Checks a value against a type; an error names the field, below `path`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$")
        field = path + where.removesuffix("`")
        if named := re.search(r"(missing required|unknown) field `(.*)`", problem, re.DOTALL):
            field += f".{named[2][:100]}"
            problem = "is not a known field" if named[1] == "unknown" else "is required"
        problem = problem.replace(" | null", "")[:200]
        raise invalid(field.lstrip("."), problem[0].lower() + problem[1:]) from None


def refuse_unsupported(
    fields: Json, neutral: Mapping[str, tuple[Any, ...]], path: str = ""
) -> Json:
    """Refuses a feature that we lack, unless it has a value that asks for nothing."""
    for name, harmless in neutral.items():
        if name in fields and fields[name] not in harmless:
            raise invalid(
                f"{path}.{name}".lstrip("."), _ADVICE.get(name, "is not supported by this server")
            )
    return {name: value for name, value in fields.items() if name not in neutral}


def json_reply(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


async def event_stream(request: web.Request, events: AsyncIterable[Json]) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={
            "Content-Type": "text/event-stream; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
    )
    await response.prepare(request)
    try:
        async for event in events:
            await response.write(_event(event))
    except ApiError as error:
        await response.write(_event(error.body()))
    await response.write_eof(b"data: [DONE]\n\n")
    return response


def _event(content: Json) -> bytes:
    data = msgspec.json.encode(content)
    if not data.isascii():  # Some clients split lines on these as well.
        for separator in "\u0085\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: " + data + b"\n\n"
