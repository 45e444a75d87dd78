"""Looking into a JSON schema and rewriting it, as far as grammars and untyped markups need to."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from outrider.markup.errors import Rejected
from outrider.markup.values import TYPES, to_json, type_of

Schema = Mapping[str, Any]

_LEFT_BEHIND = "$defs", "$id", "$schema"
_HOLD_VALUES = "const", "enum"
_HOLD_NAMES = "properties", "patternProperties", "dependentSchemas", "$defs", "definitions"


class Brancher:
    """References can loop and alternatives multiply, so its work is held to the schema's size."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps_left = 200 + len(to_json(root))

    def of(self, schema: object) -> list[Schema]:
        """Its alternatives, none with a `$ref`, a combinator or a list of types at its top."""
        found: list[Schema] = []
        pending: list[tuple[Schema, list[object]]] = [({}, [schema])]  # Merged, and to be merged.
        while pending:
            merged, parts = pending.pop()
            self._spend(merged, len(parts))
            if not parts:
                kinds = listed(merged.get("type"))
                found += [{**merged, "type": kind} for kind in kinds] if kinds else [merged]
            elif isinstance(part := parts.pop(), Mapping):
                own = dict(part)
                if "$ref" in own:
                    parts.append(follow(own.pop("$ref"), self._root))
                parts += listed(own.pop("allOf", ()))
                options = listed(own.pop("anyOf", ())) + listed(own.pop("oneOf", ()))
                self._spend(merged := _merge(merged, own), len(options) * len(parts))
                pending += [(merged, [*parts, option]) for option in reversed(options or [True])]
            elif part is not False:
                pending.append((merged, parts))
        return found

    def _spend(self, schema: Schema, others: int) -> None:
        size = len(schema) + sum(len(v) for v in schema.values() if isinstance(v, list | dict))
        self._steps_left -= 1 + (size * (1 + len(listed(schema.get("type")))) + others) // 64
        if self._steps_left < 0:
            raise Rejected("tools", "a schema has too many alternatives, or is its own definition")


def parameter_types(parameters: Schema) -> dict[str, tuple[str, ...]]:
    """A parameter that may have any type has none here."""
    brancher = Brancher(parameters)
    types: dict[str, set[object]] = {}
    for form in brancher.of(parameters):
        for key, schema in properties(form).items():
            for branch in brancher.of(schema):
                kinds = [type_of(each) for each in constants(branch)] or [str(branch.get("type"))]
                types.setdefault(key, set()).update(kinds)
    return {
        key: tuple(kind for kind in TYPES if kind in kinds) if kinds <= set(TYPES) else ()
        for key, kinds in types.items()
    }


def properties(schema: Schema) -> dict[str, Any]:
    found = schema.get("properties")
    return dict(found) if isinstance(found, Mapping) else {}


def constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list) else []


def detached(schema: Schema, root: Schema) -> Schema:
    """A schema that stands alone, with whatever its references lead to in `root`."""
    names: dict[str, str] = {}
    references: list[str] = []

    def relink(node: Schema) -> Schema:
        copied = {key: value for key, value in node.items() if key not in _LEFT_BEHIND}
        if isinstance(reference := node.get("$ref"), str):
            if reference not in names:
                names[reference] = f"d{len(names)}"
                references.append(reference)
            copied["$ref"] = f"#/$defs/{names[reference]}"
        return copied

    top = rewritten(schema, relink)
    # The list grows meanwhile.
    definitions = {names[each]: rewritten(follow(each, root), relink) for each in references}
    return {**top, "$defs": definitions} if definitions else dict(top)


def rewritten(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """With every schema in it changed, outermost first. Names and constants are no keywords."""
    if isinstance(node, list):
        return [rewritten(item, change) for item in node]
    if not isinstance(node, Mapping):
        return node
    copied = dict(change(node))
    for key, value in copied.items():
        if key in _HOLD_NAMES and isinstance(value, Mapping):
            copied[key] = {name: rewritten(each, change) for name, each in value.items()}
        elif key not in _HOLD_VALUES:
            copied[key] = rewritten(value, change)
    return copied


def nodes(schema: object) -> Iterator[tuple[Schema, int]]:
    """Every object in it, with its depth."""
    pending = [(schema, 0)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, Mapping):
            yield node, depth
            node = list(node.values())
        pending += [(child, depth + 1) for child in listed(node) if isinstance(child, dict | list)]


def follow(reference: object, root: object) -> object:
    """None if it is not a pointer to something in `root`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(step) if isinstance(node, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
    return node


def _merge(outer: Schema, inner: Schema) -> Schema:
    merged = {**inner, **outer}
    if "properties" in inner and "properties" in outer:
        first, second = properties(outer), properties(inner)
        shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
        merged["properties"] = first | second | shared
    if "required" in inner and "required" in outer:
        merged["required"] = listed(outer["required"]) + listed(inner["required"])
    if isinstance(outer.get("type"), list) and isinstance(inner.get("type"), str):
        merged["type"] = inner["type"]
    return merged
