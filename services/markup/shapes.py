"""The forms that a request may ask its answer to take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Free:
    pass


@dataclass(frozen=True, slots=True)
class JsonSchema:
    schema: Mapping[str, Any] | bool


@dataclass(frozen=True, slots=True)
class JsonObject:
    pass


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class Ebnf:
    text: str  # GBNF or Lark.


@dataclass(frozen=True, slots=True)
class Choices:
    options: Sequence[str]


@dataclass(frozen=True, slots=True)
class StructuralTag:
    spec: Mapping[str, Any]  # With `structures` and `triggers`, or with a `format`.


Shape = Free | JsonSchema | JsonObject | Regex | Ebnf | Choices | StructuralTag
