"""The kernel interface on Triton launches. Activations have the weights' type."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from outrider.protocol.scores import MAX_TOP_LOGPROBS
from outrider.worker.kernels.interface import (
    Batch,
    HeadNorms,
    KvCache,
    Logprobs,
    Matrix,
    Recording,
    RowState,
)
from outrider.worker.kernels.plain import PlainStorage
from outrider.worker.kernels.triton import (
    attention,
    elementwise,
    matmul,
    rotary,
    rows,
    sampling,
    tiles,
)
from outrider.worker.kernels.triton.platforms import Grid, Platform

T = TypeVar("T")

SPLIT_WIDTH = 8  # Rows of up to this many tokens have their keys split.


class TritonKernels(PlainStorage):
    _contracts = True  # Whether the compiler may fuse a multiplication with an addition.

    def __init__(self, platform: Platform, dtype: torch.dtype) -> None:
        super().__init__(platform.device, dtype)
        self.variant = platform.name
        self._platform = platform
        self._hardware = platform.hardware

    def record(self, step: Callable[[], T]) -> Recording[T]:
        return self._platform.record(step)

    def advance(
        self, state: RowState, slots: Tensor, offsets: Tensor, tokens: int, widest: int
    ) -> Batch:
        columns = [self._empty(tokens, dtype=torch.int32) for _ in range(3)]
        arguments = *_history(state), *_rows(state.page_table), slots, offsets, *columns
        options = {"PAGE": state.page_size, "BLOCK": 512}
        self._launch(rows.advance, (len(slots) + 1,), *arguments, len(slots), tokens, **options)
        return Batch(state, widest, slots, offsets, *columns)

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        return self.gather(table.weight, token_ids)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._empty(len(x), matrix.outputs)
        product = torch.mm if matrix.bias is None else partial(torch.addmm, matrix.bias)
        self._platform.call(partial(product, x, matrix.weight.T, out=out))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, weight, eps)

    def add_rms_norm(self, update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert residual.is_contiguous() and residual.shape == update.shape
        return self._norm(update, residual, weight, eps)

    def silu_mul(self, x: Tensor) -> Tensor:
        return self._by_stretches(elementwise.silu_mul, len(x), x.shape[1] // 2, *_rows(x))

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
        out, group = self._empty(*q.shape), q.shape[1] // cache.heads
        self._launch(
            rotary.rotate_and_store,
            (len(q), cache.heads),
            *(*_rows(q), *_rows(k), *_rows(v), *(norms or (None, None, 0.0))),
            *(rotations, batch.positions, batch.cache_slots, cache.keys, cache.values, out),
            KV_HEADS=cache.heads,
            GROUP=group,
            DIM=cache.dim,
            BLOCK_GROUP=tiles.padded(group, least=1),
            BLOCK_DIM=tiles.padded(cache.dim),
            num_warps=1,
        )
        return out

    def attend(self, q: Tensor, cache: KvCache, batch: Batch, scale: float) -> Tensor:
        out = self._empty(*q.shape)
        self._attend_split(q, cache, batch, scale, out)
        if batch.widest > SPLIT_WIDTH:
            self._attend_whole(q, cache, batch, scale, out, queries=128, skip_width=SPLIT_WIDTH)
        return out

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        return self._by_stretches(rows.gather, len(indices), x.shape[1], *_rows(x), indices)

    def sample(self, logits: Tensor, state: RowState, slots: Tensor) -> Tensor:
        tallies = self._empty(*logits.shape, dtype=torch.int32)
        out = self._empty(len(slots), dtype=torch.int32)
        filters = state.temperature, state.top_k, state.top_p, state.min_p
        penalties = state.repetition_penalty, state.presence_penalty, state.frequency_penalty
        for clear in (True, False):
            seen = slots, *_history(state), state.prompt_length
            self._by_rows(sampling.tally, logits, tallies, *seen, *penalties, CLEAR=clear)
        request = slots, state.computed, state.seed, *filters, *penalties
        self._by_rows(sampling.sample, logits, *_rows(logits), tallies, *request, out)
        return out

    def score(self, logits: Tensor, token_ids: Tensor, state: RowState, slots: Tensor) -> Logprobs:
        top = len(slots), MAX_TOP_LOGPROBS
        out = Logprobs(
            self._empty(len(slots), dtype=torch.float32),
            self._empty(*top, dtype=torch.int32),
            self._empty(*top, dtype=torch.float32),
        )
        inputs = *_rows(logits), token_ids, slots, state.top_logprobs
        self._by_rows(sampling.score, logits, *inputs, *out, TOP_WIDTH=MAX_TOP_LOGPROBS)
        return out

    def append(self, state: RowState, slots: Tensor, token_ids: Tensor) -> Tensor:
        positions, block = self._empty(len(slots), dtype=torch.int32), 256
        arguments = *_history(state), slots, token_ids, positions, len(slots)
        self._launch(rows.append, (-(-len(slots) // block),), *arguments, BLOCK=block)
        return positions

    def _norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out, width = self._empty(*x.shape), x.shape[1]
        tile = tiles.row_tile(self._hardware, width, most=tiles.padded(width))
        arguments = *_rows(x), residual, weight, float(eps), out
        self._launch(elementwise.rms_norm, (len(x),), *arguments, WIDTH=width, **tile)
        return out

    def _attend_split(
        self, q: Tensor, cache: KvCache, batch: Batch, scale: float, out: Tensor
    ) -> None:
        inputs, options = self._attention(q, cache, batch, scale, queries=16)
        (tokens, heads, dim), count = q.shape, len(batch.slots)
        width = min(batch.widest, SPLIT_WIDTH)
        programs = count * -(-width // (options["BLOCK_QUERIES"] // options["GROUP"]))
        splits = tiles.key_splits(
            self._hardware, max(1, programs) * cache.heads, attention.MAX_SPLITS.value
        )
        size = count * width * heads * splits
        parts = [self._empty(n, dtype=torch.float32) for n in (size * dim, size, size)]
        grid = programs, cache.heads, splits
        self._launch(attention.attend_split, grid, *inputs, *parts, width, **options)
        self._launch(
            attention.merge_splits,
            (max(1, count * width), heads),
            *(*parts, batch.offsets, out, count, tokens, width, splits),
            HEADS=heads,
            DIM=dim,
            BLOCK_DIM=options["BLOCK_DIM"],
            num_warps=self._hardware.warps(64),
        )

    def _attend_whole(
        self,
        q: Tensor,
        cache: KvCache,
        batch: Batch,
        scale: float,
        out: Tensor,
        queries: int,
        skip_width: int,
    ) -> None:
        inputs, options = self._attention(q, cache, batch, scale, queries)
        count, per_tile = len(batch.slots), options["BLOCK_QUERIES"] // options["GROUP"]
        grid = len(q) // per_tile + count + 1, cache.heads
        arguments = *inputs, out, count, len(q)
        self._launch(attention.attend_whole, grid, *arguments, SKIP_WIDTH=skip_width, **options)

    def _attention(
        self, q: Tensor, cache: KvCache, batch: Batch, scale: float, queries: int
    ) -> tuple[tuple[object, ...], tiles.Options]:
        """The arguments and options that both attention kernels start with."""
        assert q.is_contiguous()
        state, group = batch.state, q.shape[1] // cache.heads
        size = max(q.itemsize, cache.keys.itemsize)
        paging = *_rows(state.page_table), batch.slots, batch.offsets, batch.positions
        shape = {"KV_HEADS": cache.heads, "GROUP": group, "DIM": cache.dim, "PAGE": state.page_size}
        tile = tiles.attention_tile(self._hardware, queries, group, cache.dim, size)
        return (q, cache.keys, cache.values, *paging, scale * math.log2(math.e)), shape | tile

    def _by_stretches(self, kernel: Any, count: int, width: int, *inputs: object) -> Tensor:
        """A program for each stretch of each row of the output."""
        out, tile = self._empty(count, width), tiles.row_tile(self._hardware, width, most=1024)
        self._launch(kernel, (count, -(-width // tile["BLOCK"])), *inputs, out, WIDTH=width, **tile)
        return out

    def _by_rows(self, kernel: Any, logits: Tensor, *arguments: object, **options: object) -> None:
        count, vocab = logits.shape
        tile = tiles.row_tile(self._hardware, vocab, most=8192)
        self._launch(kernel, (count,), *arguments, VOCAB=vocab, **tile, **options)

    def _launch(self, kernel: Any, grid: Grid, *arguments: object, **options: object) -> None:
        if all(grid):
            self._platform.launch(
                kernel, grid, *arguments, enable_fp_fusion=self._contracts, **options
            )

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.activation_dtype, device=self.device)


class DeterministicTritonKernels(TritonKernels):
    """One compiled kernel does each job at every batch size, and no sum is split by the batch."""

    _contracts = False  # It might fuse a loop's body and its peeled copy differently.

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._empty(len(x), matrix.outputs)
        tile = tiles.matmul_tile(self._hardware, x.itemsize)
        grid = (-(-len(x) // tile["BLOCK_M"]) * -(-matrix.outputs // tile["BLOCK_N"]),)
        arguments = *_rows(x), matrix.weight, matrix.bias, out, len(x)
        sizes = {"OUTPUTS": matrix.outputs, "INPUTS": matrix.inputs}
        self._launch(matmul.linear, grid, *arguments, **sizes, **tile)
        return out

    def attend(self, q: Tensor, cache: KvCache, batch: Batch, scale: float) -> Tensor:
        out = self._empty(*q.shape)
        self._attend_whole(q, cache, batch, scale, out, queries=64, skip_width=0)
        return out


def _rows(x: Tensor) -> tuple[Tensor, int]:
    assert x[:1].is_contiguous(), "each row must be dense"
    return x, x.stride(0)


def _history(state: RowState) -> tuple[object, ...]:
    return *_rows(state.tokens), state.computed
