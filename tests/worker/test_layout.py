from random import Random

import numpy as np
import pytest
import torch

from outrider.protocol.base import int32
from outrider.protocol.steps import Chunk, Header, Pages, Pass, Plan
from outrider.worker.layout import lay_out
from tests.support.engine import Engine


def plan_of(chunks, decodes, padding, replay=False):
    rows = len(chunks) + len(decodes) + padding
    tokens = sum(chunk.width for chunk in chunks) + len(decodes) + padding
    header = Header(1, 0, 0, 0, rows, replay, (Pass((tokens,)),), {})
    none = int32([])
    return Plan(header, none, (), (Pages(none, none, none),), tuple(chunks), int32(decodes))


def test_any_mix_of_rows_and_padding_is_laid_out_in_order():
    for seed in range(300):
        random = Random(seed)
        slots = random.sample(range(1, 50), random.randint(0, 9))
        cut, padding = random.randint(0, len(slots)), random.choice([0, 1, 7])
        chunks = [
            Chunk(s, 0, random.randint(1, 40), 0, 0, random.random() < 0.5) for s in slots[:cut]
        ]
        layout = lay_out(plan_of(chunks, slots[cut:], padding), 0)
        inputs = layout.shape.unpack(torch.from_numpy(layout.packed))

        widths = [chunk.width for chunk in chunks] + [1] * (len(slots) - cut) + [0] * padding
        assert inputs.slots.tolist() == slots + [0] * padding
        assert inputs.offsets.tolist() == [0, *np.cumsum(widths)]
        sampled = [chunk.slot for chunk in chunks if chunk.samples] + slots[cut:]
        assert layout.sampled.tolist() == sampled
        assert inputs.sample_slots.tolist() == sampled + [0] * padding
        ends = [inputs.offsets[slots.index(slot) + 1] - 1 for slot in sampled]
        assert inputs.sample_tokens[: len(sampled)].tolist() == ends
        assert all(0 <= token < layout.shape.tokens for token in inputs.sample_tokens)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("padding", "replay"), [(0, False), (4, False), (4, True)])
def test_an_idle_step_is_an_ordinary_one(tiny, backend, padding, replay):
    runner = Engine(tiny, "--kernel-backend", backend).runner
    result = runner.launch(plan_of([], [], padding, replay)).result()
    assert (len(result.slots), result.errors) == (0, ())
