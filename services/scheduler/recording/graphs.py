"""Objects as plain data, and back. Unlike a pickle, such data can name only the core's own classes.

A scalar is itself. Anything else is a list of its kind, a number and its contents; where it occurs
again, it is a list of that number alone.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Protocol

import msgspec
import numpy as np

Array = np.ndarray[Any, Any]
_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, type[dict[Any, Any]]] = {k.__name__: k for k in (dict, OrderedDict, Counter)}
_HOMES = "outrider.protocol.", "outrider.scheduler."
# Their objects own more than memory, or none of a core's state.
_BARRED = "client", "server", "sockets", "curve", "service", "epochs", "peers", "arrivals", "dumps"


class Censor(Protocol):
    """Each is given the name of the field that the value lies in."""

    def text(self, field: str, value: str) -> str: ...

    def digest(self, value: bytes) -> bytes: ...

    def array(self, field: str, value: Array) -> Array: ...


class Flattener:
    def __init__(self, censor: Censor) -> None:
        self._censor = censor
        self._numbers: dict[int, int] = {}
        self._kept: list[object] = []  # So that no identity is used twice.

    def flatten(self, value: Any, field: str = "") -> Any:
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, str):
            return self._censor.text(field, value)
        if isinstance(value, bytes):
            return self._censor.digest(value)
        if id(value) in self._numbers:
            return [self._numbers[id(value)]]
        kind, contents = self._contents(value, field)
        self._numbers[id(value)] = len(self._kept)
        self._kept.append(value)
        return [kind, self._numbers[id(value)], contents]

    def _contents(self, value: Any, field: str) -> tuple[str, Any]:
        kind = type(value).__name__
        if isinstance(value, np.ndarray):
            shown = self._censor.array(field, value)
            return kind, [shown.dtype.str, shown.shape, shown.tobytes()]
        if kind in _SEQUENCES or kind == "deque":
            items = [self.flatten(item, field) for item in value]
            return kind, items if kind in _SEQUENCES else [items, value.maxlen]
        if isinstance(value, dict):
            pairs = [[self.flatten(k), self.flatten(v, field)] for k, v in value.items()]
            if isinstance(value, defaultdict) and isinstance(value.default_factory, type):
                return kind, [pairs, _name(value.default_factory)]
            return kind, pairs
        return _name(type(value)), {n: self.flatten(v, n) for n, v in _state(value).items()}


class Builder:
    def __init__(self) -> None:
        self._built: dict[int, Any] = {}

    def build(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        if len(data) == 1:
            return self._built[data[0]]
        kind, number, contents = data
        self._built[number] = value = self._make(kind, contents)
        return value

    def _make(self, kind: str, contents: Any) -> Any:
        if kind == "ndarray":
            dtype, shape, data = contents
            return np.frombuffer(data, dtype).reshape(shape).copy()
        if kind in _SEQUENCES:
            return _SEQUENCES[kind]([self.build(item) for item in contents])
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](self._pairs(contents))
        if kind == "deque":
            return deque(map(self.build, contents[0]), contents[1])
        if kind == "defaultdict":
            factory = list if contents[1] == "list" else _class(contents[1])
            return defaultdict(factory, self._pairs(contents[0]))
        return _instance(_class(kind), {name: self.build(v) for name, v in contents.items()})

    def _pairs(self, pairs: list[list[Any]]) -> dict[Any, Any]:
        return {self.build(key): self.build(value) for key, value in pairs}


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.").removeprefix("outrider.")


@cache
def _class(name: str) -> type:
    home, _, own = f"outrider.{name}".rpartition(".")
    found = getattr(sys.modules.get(home), own, None)
    allowed = home.startswith(_HOMES) and not home.endswith(_BARRED)
    if not (allowed and isinstance(found, type) and found.__module__ == home):
        raise ValueError(f"{name} is not part of the scheduler's core")
    return found


def _state(value: Any) -> dict[str, Any]:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if isinstance(value, tuple):
        return dict(zip(type(value)._fields, value, strict=True))  # type: ignore[attr-defined]
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return dict(value.__getstate__() or {})


def _instance(kind: type, state: dict[str, Any]) -> Any:
    if issubclass(kind, msgspec.Struct | tuple) or is_dataclass(kind):
        return kind(**state)
    value: Any = object.__new__(kind)
    getattr(value, "__setstate__", vars(value).update)(state)
    return value
