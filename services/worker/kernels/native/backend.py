"""The kernel interface on native calls. Arguments follow the structs in csrc/, in order.

Activations are float32 whatever the weights' type.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from outrider.lazy_memory import give_back
from outrider.protocol.scores import MAX_TOP_LOGPROBS
from outrider.worker.kernels.guards import ViewsOnly
from outrider.worker.kernels.interface import (
    Batch,
    HeadNorms,
    KvCache,
    Logprobs,
    Matrix,
    Recording,
    RowState,
)
from outrider.worker.kernels.native.library import Argument, Executor
from outrider.worker.kernels.native.memory import BufferPool, WeightArena, untouched
from outrider.worker.kernels.native.streams import Stream, Tape

T = TypeVar("T")

PANEL = 16  # Output columns, or cache slots, that lie side by side.
STRIP = 4 * PANEL  # The widest tile.
KEPT_BUFFER_BYTES = 32 << 20  # Of activations, while the server is idle.
_TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class NativeKernels:
    def __init__(self, executor: Executor) -> None:
        self.device = torch.device("cpu")
        self.activation_dtype = torch.float32
        self.variant = executor.instruction_set
        self._executor = executor
        self._weights = WeightArena()
        self._recorded_buffers = BufferPool()
        self._buffers = BufferPool()
        self._caches: list[Tensor] = []
        self._stream: Stream = executor

    def pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        outputs, inputs = weight.shape
        step = 2 if weight.dtype == torch.bfloat16 else 1
        if outputs % STRIP or inputs % step:
            weight = torch.nn.functional.pad(weight, (0, -inputs % step, 0, -outputs % STRIP))
        columns, depth = weight.shape
        packed = self._weights.zeros((columns // PANEL, depth // step, PANEL * step), weight.dtype)
        unit = torch.int32 if step == 2 else weight.dtype  # Interleaved pairs move as one.
        packed.view(unit).copy_(weight.view(unit).view(-1, PANEL, depth // step).transpose(1, 2))
        start = self._weights.zeros((columns,), torch.float32)
        if bias is not None:
            start[:outputs] = bias
        return Matrix(packed, start, outputs, inputs)

    def allocate_cache(self, slots: int, heads: int, dim: int, dtype: torch.dtype) -> KvCache:
        sizes = [PANEL * dim, PANEL * (dim + -dim % PANEL)]
        both = untouched((-(-slots // PANEL), heads, sum(sizes)), dtype)
        self._caches.append(both)
        keys, values = both.split_with_sizes(sizes, dim=2)
        return KvCache(keys, values, heads, dim)

    def trim(self, cache_slots: Sequence[range]) -> None:
        if self._buffers.reserved_bytes > KEPT_BUFFER_BYTES:
            self._buffers = BufferPool()
        for cache in self._caches:
            base, size = cache.data_ptr(), cache[0].nbytes
            for span in cache_slots:  # A panel's slots are interleaved, so only whole ones can go.
                give_back(base + -(-span.start // PANEL) * size, base + span.stop // PANEL * size)

    def record(self, step: Callable[[], T]) -> Recording[T]:
        eager = self._stream, self._buffers
        tape = Tape(self._executor)
        self._stream, self._buffers = tape, self._recorded_buffers
        try:
            with ViewsOnly():
                outputs = step()
        finally:
            self._stream, self._buffers = eager
        return Recording(partial(self._executor.run, tape.program()), outputs)

    def advance(
        self, state: RowState, slots: Tensor, offsets: Tensor, tokens: int, widest: int
    ) -> Batch:
        columns = [self._ints(tokens) for _ in range(3)]
        self._call(
            "advance",
            *_history(state),
            *_paging(state),
            slots,
            offsets,
            *columns,
            len(slots),
            tokens,
        )
        return Batch(state, widest, slots, offsets, *columns)

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        out = self._floats(len(token_ids), table.inputs)
        self._call("embed", token_ids, *_typed(table.weight), out, *out.shape)
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        assert matrix.bias is not None and x.shape[1] == matrix.inputs
        rows, columns = x.shape[0], matrix.bias.shape[0]
        out = self._floats(rows, columns)
        weights = *_typed(matrix.weight), matrix.bias
        self._call("linear", *_rows(x), *weights, out, rows, matrix.inputs, columns)
        return out if columns == matrix.outputs else out[:, : matrix.outputs]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._floats(*x.shape)
        groups = x.shape[1] if x.dim() == 3 else 1
        self._call("rms_norm", *_rows(x), weight, float(eps), out, len(x), groups, x.shape[-1])
        return out

    def add_rms_norm(self, update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert residual.is_contiguous() and residual.shape == update.shape
        out = self._floats(*update.shape)
        self._call("add_rms_norm", *_rows(update), residual, weight, float(eps), out, *out.shape)
        return out

    def silu_mul(self, x: Tensor) -> Tensor:
        out = self._floats(x.shape[0], x.shape[1] // 2)
        self._call("silu_mul", *_rows(x), out, *out.shape)
        return out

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
        out = self._floats(*q.shape)
        inputs = *_rows(q), *_rows(k), *_rows(v), rotations, batch.positions, batch.cache_slots
        self._call("rotate_and_store", *inputs, *_cache(cache), out, *q.shape[:2])
        return out

    def attend(self, q: Tensor, cache: KvCache, batch: Batch, scale: float) -> Tensor:
        assert q.is_contiguous()
        out = self._floats(*q.shape)
        rows = batch.slots, batch.offsets, batch.positions, *_paging(batch.state)
        sizes = len(batch.slots), *q.shape[:2]
        self._call("attend", q, *_cache(cache), *rows, float(scale), out, *sizes)
        return out

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self._floats(len(indices), x.shape[1])
        self._call("gather", *_rows(x), indices, out, *out.shape)
        return out

    def sample(self, logits: Tensor, state: RowState, slots: Tensor) -> Tensor:
        out = self._ints(len(slots))
        filters = state.temperature, state.top_k, state.top_p, state.min_p
        penalties = state.repetition_penalty, state.presence_penalty, state.frequency_penalty
        request = *_history(state), state.prompt_length, state.seed, *filters, *penalties
        self._call("sample", *_rows(logits), slots, *request, out, *logits.shape)
        return out

    def score(self, logits: Tensor, token_ids: Tensor, state: RowState, slots: Tensor) -> Logprobs:
        top = len(slots), MAX_TOP_LOGPROBS
        out = Logprobs(self._floats(len(slots)), self._ints(*top), self._floats(*top))
        inputs = *_rows(logits), token_ids, slots, state.top_logprobs
        self._call("score", *inputs, *out, *logits.shape, MAX_TOP_LOGPROBS)
        return out

    def append(self, state: RowState, slots: Tensor, token_ids: Tensor) -> Tensor:
        positions = self._ints(len(slots))
        self._call("append", *_history(state), slots, token_ids, positions, len(slots))
        return positions

    def _call(self, name: str, *arguments: Argument) -> None:
        self._stream.call(name, arguments)

    def _floats(self, *shape: int) -> Tensor:
        return self._buffers.empty(shape, torch.float32)

    def _ints(self, *shape: int) -> Tensor:
        return self._buffers.empty(shape, torch.int32)


def _rows(x: Tensor) -> tuple[Tensor, int]:
    strides = x.stride()
    assert x.dtype == torch.float32 and strides[-1] == 1, "rows must be dense float32"
    assert len(strides) == 2 or strides[1] == x.shape[2] or x.shape[1] == 1
    return x, strides[0]


def _typed(x: Tensor) -> tuple[Tensor, int]:
    return x, _TYPE_CODES[x.dtype]


def _history(state: RowState) -> tuple[Argument, ...]:
    return state.tokens, state.tokens.stride(0), state.computed


def _paging(state: RowState) -> tuple[Argument, ...]:
    return state.page_table, state.page_table.stride(0), state.page_size


def _cache(cache: KvCache) -> tuple[Argument, ...]:
    return *_typed(cache.keys), cache.heads, cache.dim
