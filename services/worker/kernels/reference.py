"""The `torch` back end: the readable statement of each kernel, for any device.

It reads lengths on the host and loops over rows, so it cannot be recorded, and torch's matmuls
round differently at different batch sizes, so it is exempt from the same-answer promise.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from outrider.protocol.scores import MAX_TOP_LOGPROBS
from outrider.worker.kernels.interface import (
    Batch,
    HeadNorms,
    KvCache,
    Logprobs,
    Matrix,
    NotRecordable,
    Recording,
    RowState,
)
from outrider.worker.kernels.plain import PlainStorage

T = TypeVar("T")
_WORD = 0xFFFFFFFF


class ReferenceKernels(PlainStorage):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.variant: str = device.type

    def record(self, step: Callable[[], T]) -> Recording[T]:
        raise NotRecordable("the torch kernels read lengths on the host")

    def advance(
        self, state: RowState, slots: Tensor, offsets: Tensor, tokens: int, widest: int
    ) -> Batch:
        token_ids, positions, cache_slots = offsets.new_zeros(3, tokens)
        for slot, (start, end) in zip(slots.tolist(), pairwise(offsets.tolist()), strict=True):
            span = state.computed[slot] + torch.arange(end - start, device=self.device)
            token_ids[start:end] = state.tokens[slot, span]
            positions[start:end] = span
            cache_slots[start:end] = _cache_slots(state, slot, span)
            state.computed[slot] += end - start
        return Batch(state, widest, slots, offsets, token_ids, positions, cache_slots)

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        return table.weight[token_ids]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, matrix.weight, matrix.bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    def add_rms_norm(self, update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(update), weight, eps)

    def silu_mul(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(x.dtype)

    def rotate_and_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: HeadNorms | None,
        rotations: Tensor,
        cache: KvCache,
        batch: Batch,
    ) -> Tensor:
        if norms:
            q, k = self.rms_norm(q, norms.q, norms.eps), self.rms_norm(k, norms.k, norms.eps)
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            low, high = x.float().chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        cache.keys[batch.cache_slots] = rotate(k).to(cache.keys.dtype)
        cache.values[batch.cache_slots] = v.to(cache.values.dtype)
        return rotate(q).to(q.dtype)

    def attend(self, q: Tensor, cache: KvCache, batch: Batch, scale: float) -> Tensor:
        out = torch.zeros_like(q)
        spans = pairwise(batch.offsets.tolist())
        for slot, (start, end) in zip(batch.slots.tolist(), spans, strict=True):
            if start == end:
                continue
            positions = batch.positions[start:end]
            context = torch.arange(int(positions[-1]) + 1, device=self.device)
            stored = _cache_slots(batch.state, slot, context)
            queries, keys, values = (
                x.float().transpose(0, 1)[None]
                for x in (q[start:end], cache.keys[stored], cache.values[stored])
            )
            visible = context <= positions[:, None]
            out[start:end] = F.scaled_dot_product_attention(
                queries, keys, values, visible, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
        return out

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def sample(self, logits: Tensor, state: RowState, slots: Tensor) -> Tensor:
        chosen = torch.empty_like(slots)
        for row, slot in enumerate(slots.tolist()):
            chosen[row] = _sample(_penalise(logits[row].float(), state, slot), state, slot)
        return chosen

    def score(self, logits: Tensor, token_ids: Tensor, state: RowState, slots: Tensor) -> Logprobs:
        logprobs = logits.float().log_softmax(-1)
        top_ids = token_ids.new_zeros(len(slots), MAX_TOP_LOGPROBS)
        for row, count in enumerate(state.top_logprobs[slots].tolist()):
            if count:
                top_ids[row, :count] = logits[row].argsort(descending=True, stable=True)[:count]
        chosen = logprobs.gather(1, token_ids[:, None].long())[:, 0]
        return Logprobs(chosen, top_ids, logprobs.gather(1, top_ids.long()))

    def append(self, state: RowState, slots: Tensor, token_ids: Tensor) -> Tensor:
        positions = state.computed[slots]
        state.tokens[slots, positions] = token_ids
        return positions


def _cache_slots(state: RowState, slot: int, positions: Tensor) -> Tensor:
    size = state.page_size
    return state.page_table[slot, positions // size] * size + positions % size


def _penalise(logits: Tensor, state: RowState, slot: int) -> Tensor:
    """Repetition looks at the prompt and the output; presence and frequency at the output."""
    history = state.tokens[slot, : int(state.computed[slot])]
    seen = history.bincount(minlength=len(logits)) > 0
    counts = history[int(state.prompt_length[slot]) :].bincount(minlength=len(logits))
    repetition = state.repetition_penalty[slot]
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    return (
        torch.where(seen, repeated, logits)
        - state.frequency_penalty[slot] * counts
        - state.presence_penalty[slot] * (counts > 0)
    )


def _sample(logits: Tensor, state: RowState, slot: int) -> Tensor:
    """Top-k, top-p and min-p in turn, each keeping ties; then Gumbel-max among what is left."""
    if state.temperature[slot] == 0:
        return logits.argmax()
    scaled = (logits - logits.max()) / state.temperature[slot]
    ranked, order = logits.sort(descending=True)
    floor = ranked[min(int(state.top_k[slot]), len(logits)) - 1]
    if state.top_p[slot] < 1:
        mass = (scaled[order].exp() * (ranked >= floor)).cumsum(0)
        floor = ranked[(mass < state.top_p[slot] * mass[-1]).sum()]
    kept = (logits >= floor) & (scaled >= state.min_p[slot].log())
    tokens = torch.arange(len(logits), device=logits.device)
    noise = gumbel_noise(int(state.seed[slot]), int(state.computed[slot]), tokens)
    return torch.where(kept, scaled + noise, -torch.inf).argmax()


def gumbel_noise(seed: int, position: int, tokens: Tensor) -> Tensor:
    """A function of (seed, position, token id) alone, so no random state is ever kept."""
    first = _scramble((seed & _WORD) ^ _scramble((position + 0x9E3779B9) & _WORD))
    second = _scramble(((seed >> 32) + _scramble(first ^ position)) & _WORD)
    hashed = _scramble((_scramble(tokens ^ first) + second) & _WORD)
    uniform = ((hashed >> 9).float() + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))


Word = TypeVar("Word", int, Tensor)


def _scramble(word: Word) -> Word:
    """MurmurHash3's finaliser, on 32-bit words."""
    word = ((word ^ (word >> 16)) * 0x85EBCA6B) & _WORD
    word = ((word ^ (word >> 13)) * 0xC2B2AE35) & _WORD
    return word ^ (word >> 16)
