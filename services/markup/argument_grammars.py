"""The grammar of one function's arguments: as a JSON object, or each within tags of its own."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from outrider.markup import schemas
from outrider.markup.chats import Function
from outrider.markup.errors import Rejected
from outrider.markup.formats import PATTERNS, with_known_formats
from outrider.markup.lark import ANY, Lark, one_of, quoted, regex
from outrider.markup.schemas import Schema
from outrider.markup.values import to_text

_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
# What tags cannot enforce: of a string, and of the arguments as a whole.
_CONDITIONS = "not", "if"
_ACROSS_ARGUMENTS = (
    *_CONDITIONS, "const", "enum", "dependentRequired", "dependentSchemas", "dependencies",
    "patternProperties",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Tags:
    """What surrounds one argument. All but `closer` are expressions."""

    start: Callable[[str], str]  # Given the key's.
    closer: str
    after: str
    before_string: str = ""
    before_json: str = ""
    string_limits: tuple[str, ...] = ()  # For a string with a length or a pattern to keep to.


def json_arguments(lark: Lark, function: Function) -> str:
    return lark.json(closed(function.parameters), _ONE_LINE | leniency(function))


def tagged_arguments(lark: Lark, function: Function, tags: Tags) -> str:
    return _Tagged(lark, function, tags).pairs()


def leniency(function: Function) -> dict[str, bool]:
    """Without `strict`, a keyword that cannot be enforced is passed over."""
    return {} if function.strict else dict(_LENIENT)


def closed(parameters: Schema) -> Schema:
    """A function that lists its parameters, or has none, gets no others unless it asks."""
    names = schemas.properties(parameters)
    open_ended = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    unlisted = any(str(key) not in names for key in schemas.listed(parameters.get("required")))
    if open_ended or unlisted or (parameters and "properties" not in parameters):
        return {**parameters, "type": "object"}
    return {"additionalProperties": False, **parameters, "type": "object"}


class _Tagged:
    def __init__(self, lark: Lark, function: Function, tags: Tags) -> None:
        self._lark, self._function, self._tags = lark, function, tags
        self._root = function.parameters
        self._branches = schemas.Brancher(self._root).of

    def pairs(self) -> str:
        start, after = self._tags.start, self._tags.after
        forms = []
        for form in self._branches(closed(self._root)):
            required = dict.fromkeys(map(str, schemas.listed(form.get("required"))), True)
            declared = schemas.properties(form)
            pairs = []
            for key, schema in (declared | required | declared).items():
                if re.search(r'[<>"]', key):
                    raise Rejected("tools", f"this model cannot write the parameter {key!r}")
                if schema is not False:
                    pair = f"{start(quoted(key))} {self._value(schema)} {after}"
                    pairs.append(self._lark.rule(pair) + "?" * (key not in required))
            others = form.get("additionalProperties", True)
            if unlisted := not pairs and others is not False:
                pairs = [f"({start('/[0-9A-Za-z_.-]{1,64}/')} {self._value(others)} {after})*"]
            self._pass_over(_unenforced(form, len(required), inf if unlisted else len(pairs)))
            forms.append(" ".join(pairs) or '""')
        if not forms:
            raise Rejected("tools", f"no arguments fit the schema of {self._function.name}")
        return one_of(*forms)

    def _value(self, schema: object) -> str:
        """With what marks it as a string or as JSON, and with its closing tag."""
        lark, end = self._lark, self._tags.closer
        options: list[tuple[bool, str]] = []
        for branch in self._branches(schema):
            if values := schemas.constants(branch):
                texts = [(isinstance(value, str), quoted(to_text(value))) for value in values]
                options += [(string, f"{text} {lark.literal(end)}") for string, text in texts]
                continue
            if branch.get("type") == "string":
                options.append((True, lark.until(end, self._string(branch))))
                continue
            if "type" not in branch and not branch.keys() & {"properties", "items"}:
                options.append((True, lark.until(end, self._string(branch))))
            alone = schemas.detached(branch, self._root)
            value = lark.json(alone, _ONE_LINE | leniency(self._function))
            options.append((False, f"{value} {lark.literal(end)}"))
        if not options:
            raise Rejected("tools", f"a parameter of {self._function.name} can have no value")
        labels = {True: self._tags.before_string, False: self._tags.before_json}
        return lark.rule(one_of(*(f"{labels[string]} {value}" for string, value in options)))

    def _string(self, schema: Schema) -> str:
        schema, terms = with_known_formats({**schema, "type": "string"}), []
        self._pass_over([keyword for keyword in _CONDITIONS if keyword in schema])
        if (name := str(schema.get("format"))) in PATTERNS:
            terms.append(regex(f"({PATTERNS[name]})"))
        elif "format" in schema:
            self._pass_over([f"the format {name[:100]!r}"])
        if "minLength" in schema or "maxLength" in schema:
            low, high = schema.get("minLength", 0), schema.get("maxLength", "")
            if not re.fullmatch(r"\d+,\d*", bounds := f"{low},{high}"):
                raise Rejected("tools", "minLength and maxLength must be whole numbers")
            terms.append(f"/(?s:.{{{bounds}}})/")
        if isinstance(pattern := schema.get("pattern"), str):  # It may match anywhere.
            before, after = ANY * (not pattern.startswith("^")), ANY * (not pattern.endswith("$"))
            terms.append(f"({before} {regex(pattern)} {after})")
        return " & ".join([*terms, *self._tags.string_limits]) if terms else ANY

    def _pass_over(self, keywords: list[str]) -> None:
        if keywords and self._function.strict:
            raise Rejected(
                "tools",
                f"{self._function.name} is strict, and {keywords[0]} cannot be enforced in this "
                "model's calls",
            )


def _unenforced(form: Schema, fewest: int, most: float) -> list[str]:
    """Returns the keywords that a call with so many tagged arguments could break."""
    found = [keyword for keyword in _ACROSS_ARGUMENTS if keyword in form]
    if isinstance(low := form.get("minProperties"), int | float) and low > fewest:
        found.append("minProperties")
    if isinstance(high := form.get("maxProperties"), int | float) and high < most:
        found.append("maxProperties")
    if most == inf and form.get("propertyNames", True) not in (True, {}, {"type": "string"}):
        found.append("propertyNames")
    return found
