"""A call of each kernel, with the least work that it must do, and PyTorch's nearest operation."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from outrider.protocol.settings import Unscaled
from outrider.selftest.inputs import PAGE_SIZE, Inputs, Scale
from outrider.worker.kernels.interface import HeadNorms, KvCache, RowState
from outrider.worker.rope import rotations

TOP_LOGPROBS = 5


@dataclass(frozen=True, slots=True)
class Trial:
    run: Callable[[], Sequence[Tensor]]  # Only its first outputs are checked: it may change state.
    in_torch: Callable[[], object]
    moved_bytes: int
    flops: int = 0


@dataclass(frozen=True, slots=True)
class Case:
    kernel: str
    label: str
    prepare: Callable[[Inputs], Trial]


def cases(scale: Scale) -> Iterator[Case]:
    model, rows, context, tokens = scale.model, scale.rows, scale.context, scale.tokens
    inner = 2 * model.intermediate_size
    for count, outputs in [(1, model.vocab_size), (1, inner), (rows, inner), (tokens, inner)]:
        yield Case("linear", f"{count} x {outputs}", partial(_linear, count, outputs))

    ragged = [(context, 1), (0, 1), (17, 0), (context // 3, 5), (context // 2, 41), (0, 9)]
    for label, spans, padding in [
        (f"decode {rows} x {context}", [(context - 1, 1)] * rows, 0),
        (f"decode 1 x {8 * context}", [(8 * context - 1, 1)], 0),
        (f"verify 4 of {rows} x {context}", [(context - 4, 4)] * rows, 0),
        (f"prefill {tokens}", [(0, tokens)], 0),
        ("ragged, padded", ragged, 3),
    ]:
        yield Case("attend", label, partial(_attend, spans, padding))

    for prepare in (_rotate_and_store, _rms_norm, _add_rms_norm, _silu_mul, _embed, _gather):
        yield Case(prepare.__name__[1:], f"{tokens} tokens", prepare)
    samplers: dict[str, dict[str, float]] = {
        "greedy": {"temperature": 0},
        "top-k, top-p": {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
        "min-p, penalties": {"min_p": 0.05, "repetition_penalty": 0.5, "frequency_penalty": 0.4},
    }
    for label, rules in samplers.items():
        yield Case("sample", f"{rows} rows, {label}", partial(_sample, rules))
    for prepare in (_score, _advance, _append):
        yield Case(prepare.__name__[1:], f"{rows} rows", prepare)


def _linear(rows: int, outputs: int, given: Inputs) -> Trial:
    width = given.model.hidden_size
    weight, bias = given.stored(outputs, width, size=width**-0.5), given.stored(outputs)
    x, matrix = given.activations(rows, width), given.kernels.pack(weight, bias)
    return Trial(
        lambda: [given.kernels.linear(x, matrix)],
        partial(F.linear, x.to(given.dtype), weight, bias),
        weight.nbytes + rows * (width + outputs) * x.itemsize,
        2 * rows * weight.numel(),
    )


def _new_cache(given: Inputs, state: RowState) -> tuple[KvCache, Tensor]:
    model, pages = given.model, state.page_table
    slots = (int(pages.max()) + 1) * PAGE_SIZE
    cache = given.kernels.allocate_cache(slots, model.kv_heads, model.head_dim, given.dtype)
    for part in (cache.keys, cache.values):  # The allocator may return what the reference wrote.
        part.fill_(torch.nan)
    table = rotations(model.head_dim, 1e6, Unscaled(), pages.shape[1] * PAGE_SIZE)
    return cache, table.to(given.kernels.device)


def _attend(spans: Sequence[tuple[int, int]], padding: int, given: Inputs) -> Trial:
    """Each span is a row's first position and its width."""
    kernels, model = given.kernels, given.model
    heads, kv_heads, dim = model.heads, model.kv_heads, model.head_dim
    state = given.state(len(spans), max(map(sum, spans)))
    cache, table = _new_cache(given, state)
    for slot, (start, width) in enumerate(spans, 1):
        k, v = given.activations(2, start + width, kv_heads, dim)
        filling = given.batch(state, slot, [start + width], 0)
        kernels.rotate_and_store(k, k, v, None, table, cache, filling)
        state.computed[slot] = start
    batch = given.batch(state, 1, [width for _, width in spans], padding)
    # Sharp, so that a few keys decide each output, and losing any stretch of keys shows.
    q = given.activations(len(batch.positions), heads, dim, size=2)

    unpaged = [
        partial(
            F.scaled_dot_product_attention,
            given.stored(count, heads, width, dim),
            given.stored(count, kv_heads, start + width, dim),
            given.stored(count, kv_heads, start + width, dim),
            is_causal=start == 0,
            enable_gqa=True,
        )
        for (start, width), count in Counter(spans).items()
        if width
    ]
    keys = sum(start + width for start, width in spans if width)
    pairs = sum(width * (2 * start + width + 1) // 2 for start, width in spans)
    return Trial(
        lambda: [kernels.attend(q, cache, batch, dim**-0.5)],
        lambda: [attend() for attend in unpaged],
        2 * (keys * kv_heads * dim * given.dtype.itemsize + q.nbytes),
        4 * pairs * heads * dim,
    )


def _rotate_and_store(given: Inputs) -> Trial:
    """What it writes to the cache is checked by reading it, in `_attend`."""
    model, tokens = given.model, given.scale.tokens
    state, dim = given.state(1, tokens), model.head_dim
    (cache, table), batch = _new_cache(given, state), given.batch(state, 1, [tokens], 0)
    qkv = given.activations(tokens, model.heads + 2 * model.kv_heads, dim)
    q, k, v = qkv.split_with_sizes([model.heads, model.kv_heads, model.kv_heads], 1)
    norms = HeadNorms(given.activations(dim), given.activations(dim), 1e-6)
    stored, places = qkv.new_empty(2, tokens, model.kv_heads, dim), batch.cache_slots % tokens

    def in_torch() -> None:
        cos, sin = table[batch.positions, None].to(q.dtype).chunk(2, -1)
        for x, weight in ((q, norms.q), (k, norms.k)):
            low, high = F.rms_norm(x, [dim], weight, norms.eps).chunk(2, -1)
            rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        stored[0, places], stored[1, places] = rotated, v

    run = partial(given.kernels.rotate_and_store, q, k, v, norms, table, cache, batch)
    return Trial(lambda: [run()], in_torch, 2 * qkv.nbytes)


def _rms_norm(given: Inputs) -> Trial:
    width = given.model.hidden_size
    x, weight = given.activations(given.scale.tokens, width), given.activations(width)
    in_torch = partial(F.rms_norm, x, [width], weight, 1e-6)
    return Trial(lambda: [given.kernels.rms_norm(x, weight, 1e-6)], in_torch, 2 * x.nbytes)


def _add_rms_norm(given: Inputs) -> Trial:
    width = given.model.hidden_size
    (x, residual), weight = (
        given.activations(2, given.scale.tokens, width),
        given.activations(width),
    )
    return Trial(
        lambda: [given.kernels.add_rms_norm(x, residual, weight, 1e-6), residual],
        lambda: F.rms_norm(residual.add_(x), [width], weight, 1e-6),
        4 * x.nbytes,
    )


def _silu_mul(given: Inputs) -> Trial:
    x = given.activations(given.scale.tokens, 2 * given.model.intermediate_size, size=3)
    gate, up = x.chunk(2, 1)
    return Trial(lambda: [given.kernels.silu_mul(x)], lambda: F.silu(gate) * up, 3 * up.nbytes)


def _embed(given: Inputs) -> Trial:
    weight = given.stored(given.model.vocab_size, given.model.hidden_size)
    table, ids = given.kernels.pack(weight, None), given.indices(given.scale.tokens, len(weight))
    in_torch = partial(F.embedding, ids, weight)
    return Trial(lambda: [given.kernels.embed(table, ids)], in_torch, 2 * weight[ids].nbytes)


def _gather(given: Inputs) -> Trial:
    x = given.activations(given.scale.tokens, given.model.hidden_size)
    indices = given.indices(len(x), len(x))
    in_torch = partial(x.index_select, 0, indices)
    return Trial(lambda: [given.kernels.gather(x, indices)], in_torch, 2 * x.nbytes)


def _decoding(given: Inputs, **columns: float) -> tuple[RowState, Tensor]:
    """Rows halfway through their output."""
    rows, context = given.scale.rows, given.scale.context
    state = given.state(rows, context)
    usual = {"computed": context, "prompt_length": context // 2, "top_k": given.model.vocab_size}
    for name, value in {**usual, "temperature": 1, **columns}.items():
        getattr(state, name)[1:] = value
    return state, given.ints(range(1, rows + 1))


def _sample(rules: dict[str, float], given: Inputs) -> Trial:
    state, slots = _decoding(given, **rules)
    logits = given.activations(len(slots), given.model.vocab_size, size=3)

    def in_torch() -> Tensor:
        if rules.get("temperature") == 0:
            return logits.argmax(-1)
        weights = logits.topk(int(rules["top_k"])).values if "top_k" in rules else logits
        return weights.float().softmax(-1).multinomial(1)

    return Trial(lambda: [given.kernels.sample(logits, state, slots)], in_torch, logits.nbytes)


def _score(given: Inputs) -> Trial:
    (state, slots), vocab = _decoding(given, top_logprobs=TOP_LOGPROBS), given.model.vocab_size
    logits, ids = given.activations(len(slots), vocab, size=3), given.indices(len(slots), vocab)

    def run() -> list[Tensor]:
        chosen, *tops = given.kernels.score(logits, ids, state, slots)
        return [chosen, *(top[:, :TOP_LOGPROBS] for top in tops)]

    return Trial(run, lambda: logits.float().log_softmax(-1).topk(TOP_LOGPROBS), logits.nbytes)


def _advance(given: Inputs) -> Trial:
    state, slots = _decoding(given)
    offsets = given.ints(range(len(slots) + 1))

    def run() -> list[Tensor]:
        batch = given.kernels.advance(state, slots, offsets, len(slots) + 2, 1)
        return [batch.token_ids, batch.positions, batch.cache_slots, state.computed]

    def in_torch() -> object:
        at = state.computed[slots]
        return state.tokens[slots, at], state.page_table[slots, at // PAGE_SIZE] + at % PAGE_SIZE

    return Trial(run, in_torch, 9 * slots.nbytes)


def _append(given: Inputs) -> Trial:
    state, slots = _decoding(given)
    ids = given.indices(len(slots), given.model.vocab_size)
    return Trial(
        lambda: [given.kernels.append(state, slots, ids), state.tokens],
        lambda: state.tokens.index_put_((slots, state.computed[slots]), ids),
        5 * slots.nbytes,
    )
