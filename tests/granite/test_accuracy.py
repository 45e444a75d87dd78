"""The published Granite MoE against transformers."""

import math
import statistics
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.granite.conftest import SMALL_POOL
from tests.serving.test_accuracy import values
from tests.support.oracle import Oracle
from tests.support.server import Server, together

pytestmark = pytest.mark.slow

NEW_TOKENS = 32
NEAR_TIE = 2e-5  # Between router logits: float32's rounding may order such a pair either way.


@pytest.fixture(scope="module")
def float32_replies(granite, prompts):
    with Server(granite, *SMALL_POOL, "--dtype", "float32") as server:
        return together(lambda p: server.generate(p, NEW_TOKENS, logprob_start_len=0), prompts)


@torch.no_grad()
def distributions_and_margins(model, tokens):
    """Gives each position's logprobs, and its least lead of a chosen expert over the next one."""
    output, chosen = model(torch.tensor([tokens]), output_router_logits=True), 8
    ranked = torch.stack(output.router_logits).topk(chosen + 1).values
    return output.logits[0].log_softmax(-1), (ranked[..., -2] - ranked[..., -1]).amin(0)


def test_float32_equals_transformers_but_for_near_ties_in_routing(
    granite, prompts, float32_replies
):
    model = AutoModelForCausalLM.from_pretrained(granite, dtype=torch.float32)
    tied, worst = [], 0.0
    for number, (prompt, reply) in enumerate(zip(prompts, float32_replies, strict=True)):
        tokens = prompt + reply["output_ids"]
        distributions, margins = distributions_and_margins(model, tokens[:-1])
        ours = torch.tensor(values(reply, "input") + values(reply, "output"))
        errors = (ours - distributions[range(len(ours)), tokens[1:]]).abs()
        wrong = ~(errors <= 1e-3)
        greedy = distributions[len(prompt) - 1 :].argmax(-1)
        wrong[len(prompt) - 1 :] |= greedy != torch.tensor(reply["output_ids"])
        agreed = int(wrong.nonzero()[0]) if wrong.any() else len(wrong)
        if agreed < len(wrong):
            assert margins[: agreed + 1].min() < NEAR_TIE, f"prompt {number}, position {agreed}"
            tied.append((number, agreed))
        worst = max([worst, *errors[:agreed].tolist()])
    print(f"largest logprob error {worst:.1e}; prompts and positions after near ties: {tied}")
    assert len(prompts) == 20 and len(tied) <= 2


def test_the_default_dtype_is_as_close_as_transformers_bfloat16(granite, prompts, float32_replies):
    texts = [p + reply["output_ids"] for p, reply in zip(prompts, float32_replies, strict=True)]
    with Server(granite, *SMALL_POOL) as server:
        replies = [server.generate(tokens, 0, logprob_start_len=0) for tokens in texts]
    bfloat16 = Oracle(granite, torch.bfloat16)
    exact = torch.tensor([values(reply, "output") for reply in float32_replies])
    ours = torch.tensor([values(reply, "input")[-NEW_TOKENS:] for reply in replies])
    theirs = torch.stack([bfloat16.logprobs(tokens)[-NEW_TOKENS:] for tokens in texts])
    errors = [float((side - exact).abs().mean()) for side in (ours, theirs)]
    print("mean absolute logprob error, ours and transformers':", errors)
    assert 0 < errors[0] <= errors[1]


def test_int8_weights_and_a_split_vocabulary_cost_little_perplexity(granite):
    """On the Python language reference's prose, which every Python installation has."""
    tokenizer = AutoTokenizer.from_pretrained(granite)
    texts = [tokenizer.encode(topics[name])[:1024] for name in ("execmodel", "objects", "naming")]

    def perplexity(*flags):
        with Server(granite, *SMALL_POOL, *flags) as server:
            replies = [server.generate(text, 0, logprob_start_len=0) for text in texts]
        return math.exp(-statistics.fmean(p for reply in replies for p in values(reply, "input")))

    usual = perplexity()
    int8, split = (perplexity(*flags) / usual for flags in (["-q", "int8"], ["--tp-size", 2]))
    print(f"perplexity {usual:.3f}; times {int8:.4f} in int8, and {split:.4f} on two ranks")
    assert int8 != 1 and int8 < 1.01
    assert split == pytest.approx(1, abs=0.005)
