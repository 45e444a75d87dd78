"""Reading a request's body, within limits, and its JSON into types."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError

from outrider.checkpoint.files import without_nulls
from outrider.tokenizer.errors import ApiError, invalid

MAX_BODY_BYTES = 16 << 20  # After decompression.
MAX_DEPTH = 64
MAX_CONTAINERS = 1 << 18  # Arrays and objects. Each takes twenty times its bytes once decoded.
MAX_STRINGS = 1 << 19  # With keys.
MAX_VALUES = 1 << 21
MAX_FIELDS = 1024  # Of a body, or an object in it that is checked field by field.
_SCANNED_BYTES = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))

_ADVICE = dict.fromkeys(
    ("bootstrap_room", "kv_transfer_params"),
    "is for an outside router, and none is needed: send requests to an instance started with "
    "--disaggregation-mode decode --prefill-url URL",
)

T = TypeVar("T")
Json = dict[str, Any]


async def read_bytes(request: web.Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise ApiError(400, "the body is cut short, or is not in its Content-Encoding") from None


async def read_object(request: web.Request) -> Json:
    """The body's fields. One that is null counts as left out."""
    data = await read_bytes(request)
    try:
        fields = decoded(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(400, f"the body {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return without_nulls(fields)


async def read_declared(request: web.Request) -> Json:
    """Likewise, for the dialects that insist on the header."""
    if request.content_type != "application/json":
        raise ApiError(400, "the Content-Type header must be application/json")
    return await read_object(request)


def decoded(data: bytes) -> Any:
    """Raises ValueError with the rest of a sentence about the text."""
    if len(data) > MAX_STRINGS or data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        _check_structure(data)
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def _check_structure(data: bytes) -> None:
    """Before anything is built from it."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') > 2 * MAX_STRINGS:
        raise ValueError(f"has more than {MAX_STRINGS} strings and keys")
    quoted, depth, containers, values = False, 0, 0, 1
    for start in range(0, len(marks), _SCANNED_BYTES):
        some = np.frombuffer(marks[start : start + _SCANNED_BYTES], np.uint8)
        quotes = some == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ quoted
        outside = some[~(inside | quotes)]
        commas = outside == ord(",")
        if (values := values + int(commas.sum())) > MAX_VALUES:
            raise ValueError(f"has more than {MAX_VALUES} values")
        opens = outside[~commas] & 2 > 0  # Of the brackets, only [ and { have that bit.
        depths = depth + np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32)
        quoted, depth = bool(inside[-1]), int(depths[-1]) if len(depths) else depth
        if depths.max(initial=0) > MAX_DEPTH:
            raise ValueError(f"is nested too deeply: the limit is {MAX_DEPTH} levels")
        if (containers := containers + int(opens.sum())) > MAX_CONTAINERS:
            raise ValueError(f"has more than {MAX_CONTAINERS} arrays and objects")


def typed(value: object, kind: type[T], path: str = "") -> T:
    """Checks a value against a type; an error names the field, below `path`."""
    if isinstance(value, dict) and isinstance(kind, msgspec.StructMeta):
        if len(value) > MAX_FIELDS:
            problem = f"has more than {MAX_FIELDS} fields"
            raise invalid(path, problem) if path else ApiError(400, f"the body {problem}")
        value = {name: _whole(field) for name, field in value.items() if field is not None}
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).replace(" `key` in `$", " `$").partition(" - at `$")
        field = path + where.removesuffix("`").removesuffix("[...]")
        if named := re.search(r"(missing required|unknown) field `(.*)`", problem, re.DOTALL):
            field += f".{named[2][:100]}"
            problem = "is not a known field" if named[1] == "unknown" else "is required"
        problem = problem.replace(" | null", "")[:200]
        raise invalid(field.lstrip("."), problem[0].lower() + problem[1:]) from None


def _whole(value: object) -> object:
    """Some JSON writers cannot tell 4 from 4.0."""
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    )


def typed_as_named(given: Json, kinds: Mapping[str, type[T]], path: str, default: str = "") -> T:
    """One of several kinds of object, which its `type` names."""
    name = typed(given.get("type") or default, str, f"{path}.type")
    if (kind := kinds.get(name.lower())) is None:
        wanted = f"expected {' or '.join(kinds)}"
        raise invalid(
            f"{path}.type", f"{name[:100]!r} is not supported; {wanted}" if name else wanted
        )
    return typed(given, kind, path)


def shaped_like(kinds: Mapping[str, type] | type) -> msgspec.Meta:
    """Describes, for OpenAPI, an object that is checked later, by one of the two above."""
    if isinstance(kinds, type):
        return msgspec.Meta(extra_json_schema=_inlined(kinds))
    options = [
        {"allOf": [{"properties": {"type": {"const": name}}}, _inlined(kind)]}
        for name, kind in kinds.items()
    ]
    return msgspec.Meta(extra_json_schema={"anyOf": options})


def _inlined(kind: type) -> Json:
    _, components = msgspec.json.schema_components([kind])
    (schema,) = components.values()  # Objects within it are `Json`, so it refers to no other.
    return dict(schema)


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
