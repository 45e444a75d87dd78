"""Paged attention.

A tile holds one KV head's queries for a few neighbouring tokens, token by token, so that a group
of heads shares each read of the cache. Rows of many tokens have tiles enough to fill a GPU, and go
to `attend_whole`. Decode and verify rows do not: `attend_split` divides their keys among programs,
and `merge_splits` joins the parts.
"""

import triton
import triton.language as tl
from triton.language import constexpr

from outrider.worker.kernels.triton.common import INFINITY, Pointer, Value, dot, narrow, put

NO_PEAK = constexpr(-1e30)  # Finite, so that a query that sees no key gives zeros and not NaN.
SEARCH_ROWS = constexpr(256)
MERGE_SPLITS = constexpr(16)
MAX_SPLITS = constexpr(64)


@triton.jit
def _attend_keys(
    queries: Value, last_visible: Value, keys: Pointer, values: Pointer, pages: Pointer,
    start: Value, end: Value, log2_scale: Value,
    SLOT_STRIDE: constexpr, DIM: constexpr, PAGE: constexpr, BLOCK_KEYS: constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """For each query: its values summed with weights 2^(score - peak), the peak, their total."""
    columns = tl.arange(0, queries.shape[1])[None, :]
    sums = tl.zeros(queries.shape, tl.float32)
    peak = tl.full((queries.shape[0],), NO_PEAK, tl.float32)
    total = tl.zeros((queries.shape[0],), tl.float32)
    for block in range(start, end, BLOCK_KEYS):
        position = block + tl.arange(0, BLOCK_KEYS)
        page = tl.load(pages + position // PAGE, position < end, 0)
        at = (page * PAGE + position % PAGE).to(tl.int64)[:, None] * SLOT_STRIDE + columns
        stored = (position < end)[:, None] & (columns < DIM)
        key, value = tl.load(keys + at, stored, 0.0), tl.load(values + at, stored, 0.0)

        scores = dot(queries, tl.trans(key), tl.zeros((queries.shape[0], BLOCK_KEYS), tl.float32))
        visible = position[None, :] <= last_visible[:, None]
        scores = tl.where(visible, scores * log2_scale, -INFINITY)
        raised = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(peak - raised)
        total = total * decay + tl.sum(weights, 1)
        sums = dot(narrow(weights, queries.dtype), value, sums * decay[:, None])
        peak = raised
    return sums, peak, total


@triton.jit
def _tile(
    first: Value, count: Value, HEADS: constexpr, GROUP: constexpr, BLOCK_QUERIES: constexpr
) -> tuple[Value, Value, Value]:
    """For each lane: its token in the tile, its place in [tokens * heads], and if it is used."""
    lane = tl.arange(0, BLOCK_QUERIES)
    token, head = lane // GROUP, tl.program_id(1) * GROUP + lane % GROUP
    return token, (first + token).to(tl.int64) * HEADS + head, token < count


@triton.jit(do_not_specialize=["slots", "offsets", "rows", "tokens"])
def attend_whole(
    q: Pointer, keys: Pointer, values: Pointer, page_table: Pointer, table_stride: Value,
    slots: Pointer, offsets: Pointer, positions: Pointer, log2_scale: Value, out: Pointer,
    rows: Value, tokens: Value,
    SKIP_WIDTH: constexpr, KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, PAGE: constexpr,
    BLOCK_QUERIES: constexpr, BLOCK_KEYS: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    """Rows wider than SKIP_WIDTH. The padding tokens count as one more row, which has no keys.

    Row r's tiles are numbered from offsets[r] // TOKENS + r, which leaves room for all of them
    and needs no prefix sum. The last tiles read the most keys, so they start first.
    """
    TOKENS: constexpr = BLOCK_QUERIES // GROUP
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    row = 0
    for block in range(1, rows + 1, SEARCH_ROWS):
        later = block + tl.arange(0, SEARCH_ROWS)
        begun = tl.load(offsets + later, later <= rows, 0) // TOKENS + later <= tile
        row += tl.sum((begun & (later <= rows)).to(tl.int32))
    real = row < rows
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1, real, tokens)
    first = start + (tile - start // TOKENS - row) * TOKENS
    count = tl.minimum(TOKENS, end - first)
    if (count > 0) & (end - start > SKIP_WIDTH):
        token, query, used = _tile(first, count, KV_HEADS * GROUP, GROUP, BLOCK_QUERIES)
        columns = tl.arange(0, BLOCK_DIM)[None, :]
        at, mask = query[:, None] * DIM + columns, used[:, None] & (columns < DIM)
        position = tl.load(positions + first)
        pages = page_table + tl.load(slots + row, real, 0).to(tl.int64) * table_stride
        head = tl.program_id(1) * DIM
        sums, _, total = _attend_keys(
            tl.load(q + at, mask, 0.0), position + token, keys + head, values + head, pages,
            0, tl.where(real, position + count, 0), log2_scale,
            KV_HEADS * DIM, DIM, PAGE, BLOCK_KEYS,
        )  # fmt: skip
        put(out + at, sums / tl.where(real, total, 1.0)[:, None], mask)


@triton.jit(do_not_specialize=["slots", "offsets", "width"])
def attend_split(
    q: Pointer, keys: Pointer, values: Pointer, page_table: Pointer, table_stride: Value,
    slots: Pointer, offsets: Pointer, positions: Pointer, log2_scale: Value,
    part_sums: Pointer, part_peaks: Pointer, part_totals: Pointer, width: Value,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, PAGE: constexpr,
    BLOCK_QUERIES: constexpr, BLOCK_KEYS: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    """Rows of up to `width` tokens. Parts are indexed [rows, width, heads, splits]."""
    TOKENS: constexpr = BLOCK_QUERIES // GROUP
    tiles = tl.cdiv(width, TOKENS)
    row, skipped = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TOKENS
    split, splits = tl.program_id(2), tl.num_programs(2)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    pages = page_table + tl.load(slots + row).to(tl.int64) * table_stride
    count = tl.minimum(TOKENS, end - start - skipped)
    if (count > 0) & (end - start <= width):
        token, query, used = _tile(start + skipped, count, KV_HEADS * GROUP, GROUP, BLOCK_QUERIES)
        columns = tl.arange(0, BLOCK_DIM)[None, :]
        mask = used[:, None] & (columns < DIM)
        position = tl.load(positions + start + skipped)
        span = tl.cdiv(position + count, splits * BLOCK_KEYS) * BLOCK_KEYS
        head = tl.program_id(1) * DIM
        sums, peak, total = _attend_keys(
            tl.load(q + query[:, None] * DIM + columns, mask, 0.0), position + token,
            keys + head, values + head, pages,
            split * span, tl.minimum((split + 1) * span, position + count), log2_scale,
            KV_HEADS * DIM, DIM, PAGE, BLOCK_KEYS,
        )  # fmt: skip
        part = (query + (row * width - start) * (KV_HEADS * GROUP)) * splits + split
        tl.store(part_sums + part[:, None] * DIM + columns, sums, mask)
        tl.store(part_peaks + part, peak, used)
        tl.store(part_totals + part, total, used)


@triton.jit(do_not_specialize=["offsets", "rows", "tokens", "width", "splits"])
def merge_splits(
    part_sums: Pointer, part_peaks: Pointer, part_totals: Pointer, offsets: Pointer, out: Pointer,
    rows: Value, tokens: Value, width: Value, splits: Value,
    HEADS: constexpr, DIM: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    """A program for each of [rows * width, heads]. They also share out clearing the padding."""
    index, head = tl.program_id(0), tl.program_id(1)
    row, token = index // width, index % width
    columns = tl.arange(0, BLOCK_DIM)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1, row < rows, 0)
    padding = tl.load(offsets + rows)
    if (start + token < end) & (end - start <= width):
        first = (index.to(tl.int64) * HEADS + head) * splits
        every = tl.arange(0, MAX_SPLITS)
        peaks = tl.load(part_peaks + first + every, every < splits, NO_PEAK)
        peak = tl.max(peaks)
        totals = tl.load(part_totals + first + every, every < splits, 0.0)
        sums = tl.zeros((MERGE_SPLITS, BLOCK_DIM), tl.float32)
        for block in range(0, splits, MERGE_SPLITS):
            split = block + tl.arange(0, MERGE_SPLITS)[:, None]
            weights = tl.exp2(tl.load(part_peaks + first + split, split < splits, NO_PEAK) - peak)
            mask = (split < splits) & (columns[None, :] < DIM)
            sums += weights * tl.load(
                part_sums + (first + split) * DIM + columns[None, :], mask, 0.0
            )
        merged = tl.sum(sums, 0) / tl.sum(totals * tl.exp2(peaks - peak))
        put(
            out + ((start + token).to(tl.int64) * HEADS + head) * DIM + columns,
            merged,
            columns < DIM,
        )
    for spare in range(padding + index, tokens, tl.num_programs(0)):
        at = (tl.cast(spare, tl.int64) * HEADS + head) * DIM + columns
        put(out + at, tl.zeros((BLOCK_DIM,), tl.float32), columns < DIM)
