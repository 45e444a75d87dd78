"""The formats of strings that Pydantic writes and llguidance does not know."""

from outrider.markup.schemas import Schema, rewritten

_ANY_TEXT = "path", "file-path", "directory-path", "password", "binary"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_INSTEAD: dict[str, dict[str, str]] = {name: {} for name in _ANY_TEXT}
_INSTEAD |= {f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)}


def with_known_formats(schema: Schema) -> dict[str, object]:
    return dict(rewritten(schema, _known))


def _known(schema: Schema) -> Schema:
    name = schema.get("format")
    if schema.get("type") == "string" and isinstance(name, str) and name in _INSTEAD:
        return _INSTEAD[name] | {key: value for key, value in schema.items() if key != "format"}
    return schema
