"""RoPE, the cache and paged attention of each back end and instruction set."""

import pytest
import torch
from torch.testing import assert_close

from outrider.protocol.settings import Unscaled
from outrider.worker.kernels.interface import HeadNorms
from outrider.worker.rope import rotations
from tests.worker.cases import DTYPES, REFERENCE, next_batch, noise, paged_state

CONTEXT = 300
# Each step maps slots to widths: prefill across key blocks, mixed with decodes and empty rows.
RAGGED = [{1: 131, 2: 1, 3: 16}, {3: 1, 1: 130, 2: 0}, {}, {2: 5, 1: 1, 3: 1}]


def attend(kernels, steps, dtype, page_size=16, heads=(6, 2, 24), padding=0, edit=lambda qkv: None):
    """Each slot's outputs, in order of position."""
    q_heads, kv_heads, dim = heads
    state = paged_state(3, CONTEXT, page_size)
    cache = kernels.allocate_cache(4 * (CONTEXT + page_size), kv_heads, dim, dtype)
    table = rotations(dim, 10000.0, Unscaled(), CONTEXT)
    qkv = noise(4, CONTEXT, q_heads + 2 * kv_heads, dim)
    edit(qkv)
    # In a 16-bit cache, a norm's last bit could round a key the other way.
    normed = kv_heads == 1 and dtype == torch.float32
    norms = HeadNorms(noise(dim, seed=1), noise(dim, seed=2), 0.1) if normed else None
    outputs = {slot: [] for slot in (1, 2, 3)}
    for widths in steps:
        batch = next_batch(kernels, state, widths, padding)
        owners = [slot for slot, width in widths.items() for _ in range(width)] + [0] * padding
        q, k, v = qkv[owners, batch.positions].split([q_heads, kv_heads, kv_heads], dim=1)
        q = kernels.rotate_and_store(q, k, v, norms, table, cache, batch)
        *rows, rest = kernels.attend(q, cache, batch, 0.4).split([*widths.values(), padding])
        assert not rest.any()
        for slot, row in zip(widths, rows, strict=True):
            outputs[slot].append(row.clone())
    return {slot: torch.cat(parts) for slot, parts in outputs.items() if parts}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("page_size", "heads"), [(16, (6, 2, 24)), (1, (2, 2, 64)), (24, (7, 1, 6)), (64, (4, 1, 128))]
)
def test_attention_matches_the_reference(kernels, dtype, page_size, heads):
    case = RAGGED, dtype, page_size, heads, 2
    assert_close(attend(kernels, *case), attend(REFERENCE, *case), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_does_not_depend_on_chunks_pages_or_neighbours(native, dtype):
    whole = attend(native, [{1: 262}], dtype)[1]
    decoded = [{1: 120}, *[{2: 2, 1: 1}] * 12, {1: 123}, *[{1: 1}] * 7]
    for steps, page_size in [(RAGGED, 16), (decoded, 16), ([{1: 97}, {1: 165}], 1), (RAGGED, 5)]:
        assert torch.equal(attend(native, steps, dtype, page_size, padding=1)[1], whole)


def test_a_token_that_is_not_finite_spoils_only_those_after_it(kernels):
    def spoil(qkv):
        qkv[1, 130] = float("nan")

    clean = attend(kernels, RAGGED, torch.bfloat16)
    spoilt = attend(kernels, RAGGED, torch.bfloat16, edit=spoil)
    assert spoilt[1][130:].isnan().all()
    assert torch.equal(spoilt[1][:130], clean[1][:130])
    assert torch.equal(spoilt[2], clean[2])


def test_advance_and_append(kernels):
    def run(kernels):
        state = paged_state(3, CONTEXT, 5)
        state.tokens[:] = torch.arange(state.tokens.numel()).view_as(state.tokens)
        seen = []
        for widths in RAGGED:
            batch = next_batch(kernels, state, widths, padding=3)
            positions = kernels.append(state, batch.slots, batch.slots * 7)
            seen += [batch.token_ids, batch.positions, batch.cache_slots, positions]
        return [*seen, state.tokens, state.computed]

    assert_close(run(kernels), run(REFERENCE), atol=0, rtol=0)
