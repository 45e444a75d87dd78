"""Looking into a JSON schema, as far as markups that write each argument apart need to."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from outrider.markup.errors import Rejected
from outrider.markup.values import type_of

Schema = Mapping[str, Any]

MAX_VISITS = 1000  # For one value. References can loop, and alternatives multiply.


def branches(schema: object, root: Schema) -> list[Schema]:
    """Its alternatives, none with a `$ref`, a combinator or a list of types at its top."""
    found: list[Schema] = []
    pending: list[tuple[Schema, list[object]]] = [({}, [schema])]  # Merged, and still to merge.
    for _ in range(MAX_VISITS):
        if not pending:
            return found
        merged, parts = pending.pop()
        if not parts:
            kinds = merged.get("type")
            found += [{**merged, "type": k} for k in kinds] if isinstance(kinds, list) else [merged]
        elif isinstance(part := parts.pop(), Mapping):
            own = dict(part)
            if "$ref" in own:
                parts.append(_follow(own.pop("$ref"), root))
            parts += listed(own.pop("allOf", ()))
            options = listed(own.pop("anyOf", ())) + listed(own.pop("oneOf", ()))
            merged = _merge(merged, own)
            pending += [(merged, [*parts, option]) for option in reversed(options or [True])]
        elif part is not False:
            pending.append((merged, parts))
    return [{}]


def parameter_types(parameters: Schema) -> dict[str, tuple[str, ...]]:
    """A parameter that may have any type has none here."""
    types: dict[str, set[str]] = {}
    for form in branches(parameters, parameters):
        for key, schema in properties(form).items():
            for branch in branches(schema, parameters):
                kinds = [type_of(each) for each in constants(branch)] or [branch.get("type", "")]
                types.setdefault(key, set()).update(k if isinstance(k, str) else "" for k in kinds)
    return {key: () if "" in kinds else tuple(sorted(kinds)) for key, kinds in types.items()}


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

    def copy(node: Any) -> Any:
        if isinstance(node, list):
            return [copy(item) for item in node]
        if not isinstance(node, Mapping):
            return node
        copied = {key: copy(value) for key, value in node.items() if key != "$defs"}
        if isinstance(reference := node.get("$ref"), str):
            if reference not in names:
                names[reference] = f"d{len(names)}"
                references.append(reference)
            copied["$ref"] = f"#/$defs/{names[reference]}"
        return copied

    top = copy(schema)
    definitions = {names[each]: copy(_follow(each, root)) for each in references}  # It grows.
    return {**top, "$defs": definitions} if definitions else dict(top)


def check_references(root: Schema) -> None:
    for reference in _references(root):
        if _follow(reference, root, missing=None) is None:
            raise Rejected("tools", f"$ref {reference!r} leads nowhere in the schema")


def _references(node: object) -> Iterator[str]:
    if isinstance(node, Mapping):
        if isinstance(reference := node.get("$ref"), str):
            yield reference
        node = list(node.values())
    for item in listed(node):
        yield from _references(item)


def _follow(reference: object, root: Schema, missing: bool | None = True) -> object:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return missing
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(step) if isinstance(node, list) else step]
        except (LookupError, TypeError, ValueError):
            return missing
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
