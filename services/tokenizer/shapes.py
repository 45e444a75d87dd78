"""The many ways in which clients ask for structured output, each as one `Shape`."""

from typing import Annotated, Any

from msgspec import Meta, Struct, json

from outrider.markup import shapes
from outrider.markup.shapes import Shape
from outrider.tokenizer.bodies import (
    Json,
    decoded,
    refuse_unsupported,
    shaped_like,
    typed,
    typed_as_named,
)
from outrider.tokenizer.errors import invalid

MAX_SHAPE_BYTES = 128 << 10

Options = Annotated[list[str], Meta(min_length=1, max_length=4096)]


class _Plain(Struct):
    pass


class _AnyObject(Struct):
    schema: Json | None = None  # As llama.cpp's clients send it.


class _Schema(Struct):
    schema: Json


class _Wrapped(Struct):
    json_schema: Annotated[Json, shaped_like(_Schema)] = {}
    schema: Json | None = None  # Where the Responses and Messages dialects have it.


class _Tagged(Struct):
    pass


class _Structured(Struct, forbid_unknown_fields=True):
    """vLLM's."""

    json: Json | str | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: Options | None = None
    structural_tag: Json | str | None = None
    json_object: bool = False


FORMATS: dict[str, type[Struct]] = {
    "text": _Plain,
    "json_object": _AnyObject,
    "json_schema": _Wrapped,
    "structural_tag": _Tagged,
}
Format = Annotated[Json, shaped_like(FORMATS)]
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "whitespace_pattern": (None,),
    **dict.fromkeys(
        ("disable_fallback", "disable_any_whitespace", "disable_additional_properties"),
        (None, False),
    ),
}


class ShapeFields(Struct, kw_only=True):
    response_format: Format = {}
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: Json | str | None = None
    structured_outputs: Annotated[Json, shaped_like(_Structured)] = {}
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: Options | None = None


def read_shape(body: Json, formats: Json) -> tuple[str, Shape]:
    """With the field that gave it. `formats` has the dialect's own, by their paths."""
    fields = typed(body, ShapeFields)
    known = refuse_unsupported(fields.structured_outputs, _UNSUPPORTED, "structured_outputs")
    nested = typed(known, _Structured, "structured_outputs")
    given: dict[str, Any] = {name: getattr(fields, name) for name in fields.__struct_fields__}
    del given["structured_outputs"], given["response_format"]
    given |= {f"structured_outputs.{n}": getattr(nested, n) for n in nested.__struct_fields__}
    found = [(p, _shape(p, v)) for p, v in given.items() if v is not None and v is not False]
    for path, value in ({"response_format": fields.response_format} | formats).items():
        if value and (shape := _format(path, value)) != shapes.Free():
            found.append((path, shape))
    if len(found) > 1:
        raise invalid(found[1][0], f"cannot be combined with {found[0][0]}")
    return found[0] if found else ("", shapes.Free())


def check_size(path: str, value: object) -> None:
    if len(json.encode(value)) > MAX_SHAPE_BYTES:
        raise invalid(path, f"is larger than {MAX_SHAPE_BYTES} bytes")


def _shape(path: str, value: Any) -> Shape:
    check_size(path, value)
    match path.rpartition(".")[2].removeprefix("guided_"):
        case "json" | "json_schema":
            return shapes.JsonSchema(_object(path, value))
        case "structural_tag":
            return shapes.StructuralTag(_object(path, value))
        case "regex":
            return shapes.Regex(value)
        case "choice":
            return shapes.Choices(tuple(value))
        case "json_object":
            return shapes.JsonObject()
        case _:
            return shapes.Ebnf(value)


def _format(path: str, value: Json) -> Shape:
    check_size(path, value)
    match typed_as_named(value, FORMATS, path):
        case _AnyObject(None):
            return shapes.JsonObject()
        case _Wrapped(wrapped, None):
            return shapes.JsonSchema(typed(wrapped, _Schema, f"{path}.json_schema").schema)
        case _Wrapped(schema=dict(schema)) | _AnyObject(dict(schema)):
            return shapes.JsonSchema(schema)
        case _Tagged():
            return shapes.StructuralTag(value)
        case _:
            return shapes.Free()


def _object(path: str, value: Json | str) -> Json:
    try:
        found = decoded(value.encode()) if isinstance(value, str) else value
    except ValueError as error:
        raise invalid(path, str(error)) from None
    return typed(found, Json, path)
