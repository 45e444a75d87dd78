"""The bookkeeping of a step's rows, so that a recorded step needs nothing from the host."""

import triton
import triton.language as tl
from triton.language import constexpr

from outrider.worker.kernels.triton.common import Pointer, Value


@triton.jit(do_not_specialize=["slots", "offsets", "rows", "tokens"])
def advance(
    history: Pointer, history_stride: Value, computed: Pointer,
    page_table: Pointer, group_stride: Value, table_stride: Value, slots: Pointer, offsets: Pointer,
    token_ids: Pointer, positions: Pointer, token_slots: Pointer, cache_slots: Pointer,
    rows: Value, tokens: Value, GROUPS: constexpr, PAGE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program for each row, and one more for the padding tokens."""
    row = tl.program_id(0)
    real = row < rows
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1, real, tokens)
    slot = tl.load(slots + row, real, 0).to(tl.int64)
    first = tl.load(computed + slot)
    for block in range(start, end, BLOCK):
        token = block + tl.arange(0, BLOCK)
        inside = token < end
        position = tl.where(real, first + token - start, 0)
        token_id = tl.load(history + slot * history_stride + position, inside, 0)
        tl.store(token_ids + token, tl.where(real, token_id, 0), inside)
        tl.store(positions + token, position, inside)
        tl.store(token_slots + token, slot, inside)
        entry = page_table + slot * table_stride + position // PAGE
        for group in tl.static_range(GROUPS):
            page = tl.load(entry, inside, 0)
            tl.store(cache_slots + group * tokens + token, page * PAGE + position % PAGE, inside)
            entry += group_stride
    tl.debug_barrier()  # Every warp has read `computed` before one of them writes it.
    tl.store(computed + slot, first + end - start, real & (end > start))


@triton.jit(do_not_specialize=["indices"])
def gather(
    x: Pointer, stride: Value, indices: Pointer, out: Pointer, WIDTH: constexpr, BLOCK: constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = x + tl.load(indices + row).to(tl.int64) * stride
    tl.store(
        out + row * WIDTH + columns, tl.load(source + columns, columns < WIDTH), columns < WIDTH
    )


@triton.jit(do_not_specialize=["slots", "rows"])
def append(
    history: Pointer, history_stride: Value, computed: Pointer,
    slots: Pointer, token_ids: Pointer, positions: Pointer, rows: Value, BLOCK: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < rows
    slot = tl.load(slots + row, inside, 0).to(tl.int64)
    position = tl.load(computed + slot)
    tl.store(positions + row, position, inside)
    tl.store(history + slot * history_stride + position, tl.load(token_ids + row, inside), inside)
