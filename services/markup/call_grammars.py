"""The grammar of calls in each markup. Where a markup has variants, the model picks its own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from outrider.markup import schemas
from outrider.markup.chats import Function
from outrider.markup.depths import check_schema
from outrider.markup.errors import Rejected
from outrider.markup.lark import ANY, Lark, one_of, quoted, regex
from outrider.markup.schemas import Schema
from outrider.markup.syntaxes import DeepSeekV3, Dsml, Glm, Llama, Mimo, Syntax
from outrider.markup.values import to_json, to_text

# At most one space, or one line break and an indent, between the parts of a value.
SPACED = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,24}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_NEWLINE = '"\\n"?'


@dataclass(frozen=True, slots=True)
class Calls:
    whole: str  # An answer that is only calls.
    block: str  # What follows the opener of one block.


def call_grammar(lark: Lark, syntax: Syntax, functions: Sequence[Function], many: bool) -> Calls:
    for function in functions:
        _check(function.parameters)
    call = lark.rule(one_of(*(_call(lark, syntax, function) for function in functions)))
    opener, closer = lark.literal(syntax.opener), lark.literal(syntax.closer)
    if isinstance(syntax, Llama):
        block = lark.rule(f'{call} ("; " {call})*') if many else call
        return Calls(f"({opener})? {block}", block)
    if isinstance(syntax, DeepSeekV3 | Dsml):
        block = lark.rule(f"({_NEWLINE} {call}){'+' * many} {_NEWLINE} {closer}")
        return Calls(f"{opener} {block}", block)
    block = lark.rule(f"{call} {closer}")
    more = f" ({_NEWLINE} {opener} {block})*" if many else ""
    return Calls(f"{opener} {block}{more}", block)


def _check(parameters: Schema) -> None:
    check_schema(parameters, "tools")
    for node, _ in schemas.nodes(parameters):
        reference = node.get("$ref")
        if isinstance(reference, str) and schemas.follow(reference, parameters) is None:
            raise Rejected("tools", f"$ref {reference!r} does not point into the schema")


def _call(lark: Lark, syntax: Syntax, function: Function) -> str:
    name, text, newline = function.name, lark.literal, _NEWLINE
    if isinstance(syntax, Llama):  # All of it is JSON, so that it can stand beside a JSON shape.
        fields = {"name": {"const": name}, "parameters": _closed(function.parameters)}
        whole = _closed({"properties": fields, "required": list(fields)})
        alone = schemas.detached(whole, function.parameters)
        return lark.json(alone, SPACED | _leniency(function))
    if isinstance(syntax, Mimo):
        pairs = _Arguments(lark, syntax, function).pairs(
            lambda key: f'"<parameter=" {key} ">"', '"\\n"'
        )
        return lark.rule(f'"\\n" {quoted(f"<function={name}>")} "\\n" {pairs} "</function>\\n"')
    if isinstance(syntax, Glm):
        tags = text("<arg_key>"), text("</arg_key>"), text("<arg_value>")
        pairs = _Arguments(lark, syntax, function).pairs(
            lambda key: f"{tags[0]} {key} {tags[1]} {newline} {tags[2]}", newline
        )
        return lark.rule(f"{quoted(name)} {newline} {pairs}")
    if isinstance(syntax, Dsml):
        start, invoke = text(f'{syntax.quotes[0]} name="'), text(f'{syntax.INVOKE}{name}">\n')
        pairs = _Arguments(lark, syntax, function).pairs(lambda key: f"{start} {key}", '"\\n"')
        return lark.rule(f"{invoke} {pairs} {newline} {text(syntax.END_INVOKE)}")
    arguments = lark.json(_closed(function.parameters), _ONE_LINE | _leniency(function))
    if isinstance(syntax, DeepSeekV3):
        start = text(f"function{syntax.SEPARATOR}{name}\n```json\n")
        fenced = f'{start} {arguments} "\\n```"'
        bare = f"{text(name + syntax.SEPARATOR)} {arguments}"
        return lark.rule(f"{text(syntax.BEGIN)} {one_of(fenced, bare)} {text(syntax.END)}")
    start = quoted(f'\n{{"name": {to_json(name)}, "arguments": ')
    return lark.rule(f'{start} {arguments} "}}\\n"')


def _leniency(function: Function) -> dict[str, bool]:
    """Without `strict`, a keyword that cannot be enforced is passed over."""
    return {} if function.strict else dict(_LENIENT)


def _closed(parameters: Schema) -> Schema:
    """A function that lists its parameters, or has none, gets no others unless it asks."""
    names = schemas.properties(parameters)
    open_ended = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    unlisted = any(str(key) not in names for key in schemas.listed(parameters.get("required")))
    if open_ended or unlisted or (parameters and "properties" not in parameters):
        return {**parameters, "type": "object"}
    return {"additionalProperties": False, **parameters, "type": "object"}


class _Arguments:
    """Of a function, in a markup that gives each argument its own tags."""

    def __init__(self, lark: Lark, syntax: Syntax, function: Function) -> None:
        self._lark, self._syntax, self._function = lark, syntax, function
        self._root = function.parameters
        self._branches = schemas.Brancher(self._root).of

    def pairs(self, start: Callable[[str], str], after: str) -> str:
        forms = []
        for form in self._branches(_closed(self._root)):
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
            if not pairs and others is not False:
                pairs = [f"({start('/[0-9A-Za-z_.-]{1,64}/')} {self._value(others)} {after})*"]
            forms.append(" ".join(pairs) or '""')
        if not forms:
            raise Rejected("tools", f"no arguments fit the schema of {self._function.name}")
        return one_of(*forms)

    def _value(self, schema: object) -> str:
        """With its closing tag, and in DSML with the attribute that says if it is a string."""
        lark, end = self._lark, self._syntax.quotes[1]
        labelled = isinstance(self._syntax, Dsml)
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
                options.append((True, lark.until(end)))
            alone = schemas.detached(branch, self._root)
            value = lark.json(alone, _ONE_LINE | _leniency(self._function))
            options.append((False, f"{value} {lark.literal(end)}"))
        if not options:
            raise Rejected("tools", f"a parameter of {self._function.name} can have no value")
        labels = {s: quoted(f'" string="{to_json(s)}">') * labelled for s in (True, False)}
        return lark.rule(one_of(*(f"{labels[string]} {value}" for string, value in options)))

    def _string(self, schema: Schema) -> str:
        terms = []
        if "minLength" in schema or "maxLength" in schema:
            low, high = schema.get("minLength", 0), schema.get("maxLength", "")
            if not re.fullmatch(r"\d+,\d*", bounds := f"{low},{high}"):
                raise Rejected("tools", "minLength and maxLength must be whole numbers")
            terms.append(f"/(?s:.{{{bounds}}})/")
        if isinstance(pattern := schema.get("pattern"), str):  # It may match anywhere.
            before, after = ANY * (not pattern.startswith("^")), ANY * (not pattern.endswith("$"))
            terms.append(f"({before} {regex(pattern)} {after})")
        if terms and isinstance(self._syntax, Mimo):  # Such newlines would be read as padding.
            terms.append(r"~/\n(?s:.*)\n/")
        return " & ".join(terms) or ANY
