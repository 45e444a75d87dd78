"""The formats of strings that Pydantic writes and llguidance does not know."""

from collections.abc import Mapping
from typing import Any

_ANY_TEXT = "path", "file-path", "directory-path", "password", "binary"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_INSTEAD: dict[str, dict[str, str]] = {name: {} for name in _ANY_TEXT}
_INSTEAD |= {f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)}


def with_known_formats(schema: Mapping[str, Any]) -> dict[str, Any]:
    known = {key: v if key in ("const", "enum") else _within(v) for key, v in schema.items()}
    name = known.get("format")
    if known.get("type") == "string" and isinstance(name, str) and name in _INSTEAD:
        del known["format"]
        return _INSTEAD[name] | known
    return known


def _within(node: Any) -> Any:
    if isinstance(node, list):
        return [_within(item) for item in node]
    return with_known_formats(node) if isinstance(node, Mapping) else node
