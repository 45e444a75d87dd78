import json
import time
from itertools import pairwise
from random import Random

import msgspec
import pytest

from outrider.markup.chats import Function
from outrider.markup.parsing import Parser
from outrider.markup.syntaxes import syntax_of
from outrider.protocol.markup import Call, Content, Markup, Reasoning
from tests.markup.support import MARKERS, NAMES, SAMPLES, markup_of, parse

CALLS = Call("weather", '{"city": "Zürich", "days": 3}'), Call("now", "{}")
SCRAPS = [*MARKERS, *'<>/{}[]";\\\n a1', "weather", "now", "\\ud800", "NaN", "```", "</parameter>"]


def cut(text, random):
    ends = sorted(random.choices(range(len(text) + 1), k=random.randint(0, len(text))))
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


def damaged(text, random):
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(text) + 1)
        scrap = "".join(random.choices(SCRAPS, k=random.randint(0, 2)))
        text = text[:at] + scrap + text[at + random.choice([0, 1, 9, 999]) :]
    return text


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_cut_at_every_position(name):
    words = "" if name == "llama" else "Let me see."
    text = f"\n<think>\nA < b,\n\nso\n</think>\n\n{words}\n{SAMPLES[name]}\n"
    expected = Reasoning("A < b,\n\nso"), *([Content(words)] if words else []), *CALLS
    markup = markup_of(name, "possible")
    assert parse(markup, *text) == expected
    for at in range(len(text) + 1):
        assert parse(markup, text[:at], text[at:]) == expected


@pytest.mark.parametrize("name", SAMPLES)
def test_any_cut_of_any_text_gives_the_same_parts_and_loses_nothing(name):
    random, without_calls = Random(0), 0
    for _ in range(300):
        markup = markup_of(name, random.choice(["none", "none", "possible", "open"]))
        thought = "" if markup.reasoning == "none" else "<think>\na\n</think>\n"
        text = damaged(thought + SAMPLES[name], random)
        parts = parse(markup, text)
        assert parse(markup, *cut(text, random)) == parts, text
        if not thought and not any(isinstance(part, Call) for part in parts):
            without_calls += 1
            assert parts == ((Content(text),) if text else ())
    assert without_calls > 10


@pytest.mark.parametrize("name", NAMES)
def test_scraps_between_calls_are_all_kept(name):
    """A fuzz. Without the calls as they were written, what remains is the content."""
    random, markup = Random(1), markup_of(name)
    call = syntax_of(name).write([("weather", {"city": "X"})])
    for _ in range(500):
        text = "".join(random.choices([*SCRAPS, *[call] * 5], k=random.randint(0, 12)))
        parts = parse(markup, *cut(text, random))
        assert parts == parse(markup, text) and msgspec.msgpack.encode(parts)
        if all(part.name == "weather" for part in parts if isinstance(part, Call)):
            again = "".join(call if isinstance(part, Call) else part.text for part in parts)
            assert visible(again) == visible(text) or "weather" in text.replace(call, "")


def visible(text):
    return "".join(text.replace("<|python_tag|>", "").replace(";", "").split())


@pytest.mark.parametrize("name", SAMPLES)
def test_an_unknown_tool_or_an_unfinished_call_is_content(name):
    unknown = SAMPLES[name].replace("weather", "other").replace("now", "then")
    assert parse(markup_of(name), unknown) == (Content(unknown),)
    unfinished = SAMPLES[name].partition("days")[0]
    assert parse(markup_of(name), *unfinished) == (Content(unfinished),)


@pytest.mark.parametrize("name", NAMES)
def test_markers_inside_a_value_are_part_of_it(name):
    syntax = syntax_of(name)
    city = f' {syntax.opener} "a\\" {syntax.closer}\n}} </function> </｜DSML｜invoke> ``` \\'
    (call,) = parse(markup_of(name), *syntax.write([("weather", {"city": city})]))
    assert json.loads(call.arguments) == {"city": city}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", ["NaN", "1e999", '"\\ud800"', "[" * 5000 + "]" * 5000], ids=len)
def test_json_that_a_client_could_not_read_never_reaches_it_as_json(name, value):
    text = syntax_of(name).write([("weather", {"days": 12345})]).replace("12345", value)
    as_text = Call("weather", json.dumps({"days": value}))
    assert parse(markup_of(name), text) == (as_text if name in ("mimo", "glm") else Content(text),)


def test_a_broken_call_does_not_hide_the_next():
    broken = 'Use <tool_call>: <tool_call>\n{"name": "now}\n</tool_call>'
    parts = parse(markup_of("hermes"), f"{broken}\n{SAMPLES['hermes']}\nDone.\n")
    assert parts == (Content(broken), *CALLS, Content("\nDone.\n"))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "12", 12),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "object"}, '{"b": [1.5]}', {"b": [1.5]}),
        ({}, "[1]", [1]),
        ({}, "None", "None"),
        ({"type": [[]], "enum": 1, "anyOf": 2}, "1", 1),
    ],
)
@pytest.mark.parametrize("name", ["mimo", "glm"])
def test_untyped_values_follow_the_schema(name, schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"enum": ["12", "13"]}}}
    markup = markup_of(name, functions=[Function("f", "", parameters, False)])
    (call,) = parse(markup, syntax_of(name).write([("f", {"a": text})]))
    assert call.arguments == json.dumps({"a": value})


def test_qwen_coders_newlines_around_a_value_are_dropped():
    text = SAMPLES["mimo"].replace("Zürich", "\nZürich\n").replace("3", "\n3\n")
    assert parse(markup_of("mimo"), text) == CALLS


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        ("open", "a</think>b</think>", (Reasoning("a"), Content("b</think>"))),
        ("open", "<think>\na</think>\n  b", (Reasoning("a"), Content("  b"))),
        ("open", "a\n</thi", (Reasoning("a\n</thi"),)),
        ("possible", "<think>\n\n</think>\n\nb", (Content("b"),)),
        ("possible", "\n <thi", (Content("\n <thi"),)),
        ("possible", "a<think>b</think>", (Content("a<think>b</think>"),)),
        ("none", "<think>a</think>", (Content("<think>a</think>"),)),
    ],
)
def test_reasoning(start, text, expected):
    markup = Markup(start, "none", ())
    assert parse(markup, text) == parse(markup, *text) == expected


def test_text_is_not_held_longer_than_it_must_be():
    parser = Parser(markup_of("hermes", "open"))
    assert parser.feed("a </th") == [Reasoning("a ")]
    assert parser.feed("ink>b <t") == [Content("b")]
    assert parser.feed("d>") == [Content(" <td>")]
    assert parser.feed('<tool_call>{"name": "now"}</tool_call>') == [CALLS[1]]


@pytest.mark.parametrize("name", NAMES)
def test_time_is_linear(name):
    """Reading the block again at each piece or marker would take minutes."""
    syntax, started = syntax_of(name), time.process_time()
    for filler in ("\n" * 50, f" {syntax.closer}" * 4, syntax.quotes[0] * 4):
        for start in ("", syntax.opener, SAMPLES[name].partition("rich")[0]):
            assert parse(markup_of(name, "possible"), start, *[filler] * 1500, syntax.closer)
    assert time.process_time() - started < 3
