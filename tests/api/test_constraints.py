"""Reasoning budgets, custom tools' grammars and grammars' failures, through a real server."""

import json
import re

import pytest

HI = [{"role": "user", "content": "Hi"}]
# Left alone, it reasons for 400 tokens: 67 is "a".
ENDLESS = {"regex": r"<think>a{1,400}</think>Done", "logit_bias": {"67": 100}}


def test_a_messages_budget_closes_the_thinking(agent):
    thinking = {"type": "enabled", "budget_tokens": 20}
    body = {"model": "m", "max_tokens": 200, "messages": HI, "thinking": thinking}
    reply = agent.json("/v1/messages", body | ENDLESS)
    thought, text = reply["content"]
    assert (thought["thinking"], text["text"]) == ("a" * (20 - len("<think>")), "Done")
    assert reply["stop_reason"] == "end_turn"


@pytest.mark.parametrize(
    "field",
    [
        {"thinking_token_budget": 9},
        {"max_thinking_tokens": 9},
        {"thinking_budget_tokens": 9},
        {"reasoning_budget_tokens": 9},
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
    ],
    ids=str,
)
def test_a_chats_budget_has_every_servers_name(agent, field):
    body = {"messages": HI, "max_tokens": 200, "separate_reasoning": False}
    reply = agent.json("/v1/chat/completions", body | ENDLESS | field)
    assert reply["choices"][0]["message"]["content"] == "<think>aa</think>Done"


def test_a_custom_tools_input_follows_its_lark_grammar(agent):
    source = 'start: "Begin" LF line~2 "End"\nline: "+" /["a-c]{3}/ LF\n%import common.LF'
    form = {"type": "grammar", "syntax": "lark", "definition": source}
    tool = {"type": "custom", "name": "patch", "format": form}
    body = {"input": "Hi", "tools": [tool], "tool_choice": "required", "seed": 1}
    (call,) = agent.json("/v1/responses", body | {"parallel_tool_calls": False})["output"]
    assert re.fullmatch(r'Begin\n(\+["a-c]{3}\n){2}End', call["input"])


def test_a_required_call_passes_over_what_cannot_be_enforced(agent):
    properties = {
        "host": {"type": "str", "pattern": r"^(?!\.)[a-z.]+$", "maxLength": 3},
        "share": {"type": "float", "enum": [0.5]},
    }
    function = {"name": "f", "parameters": {"properties": properties, "required": list(properties)}}
    body = {"messages": HI, "tools": [{"type": "function", "function": function}], "seed": 1}
    body |= {"tool_choice": "required", "parallel_tool_calls": False}
    (call,) = agent.json("/v1/chat/completions", body)["choices"][0]["message"]["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    assert len(arguments["host"]) <= 3 and arguments["share"] == 0.5


def test_a_grammar_that_passes_its_budget_in_mid_output_is_the_clients_fault(agent):
    body = {"prompt": "Hi", "ebnf": "root ::= e\ne ::= e e e | e e | [ab]"}
    reply = agent.call("/v1/completions", body | {"min_tokens": 120, "max_tokens": 120})
    assert reply.status == 400 and "work budget" in reply.json()["error"]["message"]
