import shutil

import pytest

from outrider.config.arguments import parse
from outrider.config.resolve import describe
from outrider.markup import deepseek_v32
from outrider.markup.detection import detect
from tests.markup.support import CHATML, SAMPLES, write_vocabulary
from tests.support.engine import CPU


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in ("llama", "granite 3.1")])
def test_the_template_comes_first(tmp_path, name):
    assert detect(SAMPLES[name], "deepseek_v32", tmp_path) == (name.split()[0], "none")
    assert detect(f"</think>{SAMPLES[name]}", "llama", tmp_path) == (name.split()[0], "think")


@pytest.mark.parametrize(
    ("model_type", "tokens", "expected"),
    [
        ("llama", [], ("hermes", "none")),
        ("llama", ["<|python_tag|>"], ("llama", "none")),
        ("granitemoe", ["<|tool_call|>"], ("granite", "none")),
        ("qwen3", ["<tool_call>", "</think>"], ("hermes", "think")),
        ("mimo_v2_flash", ["<tool_call>", "</think>"], ("mimo", "think")),
        ("glm_moe_dsa", [], ("glm", "none")),
        ("deepseek_v3", [], ("deepseek_v3", "none")),
        ("other", ["<｜tool▁calls▁begin｜>", "｜DSML｜"], ("deepseek_v32", "none")),
    ],
)
def test_then_the_models_type_and_the_vocabulary(tmp_path, model_type, tokens, expected):
    write_vocabulary(tmp_path, plain=tokens)
    assert detect(CHATML, model_type, tmp_path) == expected


def chosen(*words):
    settings = describe(parse([*map(str, words)]), CPU)
    return settings.chat_template, settings.tool_call_parser, settings.reasoning_parser


def test_the_flags_override_the_checkpoint(tiny):
    assert chosen(tiny)[1:] == chosen(tiny, "--tool-call-parser", "auto")[1:] == ("hermes", "none")
    flags = "--tool-call-parser", "none", "--reasoning-parser", "deepseek-r1"
    assert chosen(tiny, *flags)[1:] == ("none", "always_think")
    assert chosen(tiny, "--tool-call-parser", "granite")[1] == "granite"


def test_deepseek_v32_gets_its_encoding_unless_there_is_a_template(families, tmp_path):
    shutil.copy(families["deepseek_v32"] / "config.json", tmp_path)
    assert chosen(tmp_path) == (deepseek_v32.TEMPLATE, "deepseek_v32", "think")
    assert chosen(tmp_path, "--chat-template", CHATML)[0] == CHATML
