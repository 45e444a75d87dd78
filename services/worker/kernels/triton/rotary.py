"""Head norms, RoPE and the cache write, in one kernel. The cache is [slots, KV heads, dim]."""

import triton
import triton.language as tl
from triton.language import constexpr

from outrider.worker.kernels.triton.common import INFINITY, Pointer, Value, narrow, put


@triton.jit
def _rotate(
    source: Pointer, target: Pointer, mask: Value, gains: Pointer | None, eps: Value,
    rotation: Pointer, shift: Value, HALF: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """`source` and `target` are columns that point at heads. `shift` is added to the result."""
    pair = tl.arange(0, BLOCK)[None, :]
    inside = pair < HALF
    low = tl.load(source + pair, mask & inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF + pair, mask & inside, 0.0).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(gains + pair, inside, 0.0).to(tl.float32)
        high *= scale * tl.load(gains + HALF + pair, inside, 0.0).to(tl.float32)
    cos, sin = tl.load(rotation + pair, inside, 0.0), tl.load(rotation + HALF + pair, inside, 0.0)
    put(target + pair, low * cos - high * sin + shift, mask & inside)
    put(target + HALF + pair, high * cos + low * sin + shift, mask & inside)


@triton.jit
def rotate_and_store(
    q: Pointer, q_stride: Value, k: Pointer, k_stride: Value, v: Pointer, v_stride: Value,
    q_gains: Pointer | None, k_gains: Pointer | None, eps: Value,
    rotations: Pointer, positions: Pointer, cache_slots: Pointer,
    keys: Pointer, values: Pointer, out: Pointer,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr,
    BLOCK_GROUP: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    """A program for each token and KV head, with that head's group of queries."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rotation = rotations + tl.load(positions + token).to(tl.int64) * DIM
    cached = (tl.load(cache_slots + token).to(tl.int64) * KV_HEADS + head) * DIM

    # A zero weight does not hide a value that is not finite from earlier tokens in its tile, whose
    # pages other requests may share. So such a value is stored as zero, and its key as NaN.
    columns = tl.arange(0, BLOCK_DIM)
    value = tl.load(v + token * v_stride + head * DIM + columns, columns < DIM, 0.0)
    value = narrow(value.to(tl.float32), values.dtype.element_ty).to(tl.float32)
    put(values + cached + columns, tl.where(tl.abs(value) < INFINITY, value, 0.0), columns < DIM)
    nan_or_zero = tl.sum(value * 0.0)

    one = tl.arange(0, 1)[:, None]
    key = k + token * k_stride + head * DIM + one
    _rotate(
        key, keys + cached + one, one == 0, k_gains, eps,
        rotation, nan_or_zero, DIM // 2, BLOCK_DIM // 2,
    )  # fmt: skip
    member = tl.arange(0, BLOCK_GROUP)[:, None]
    at = (head * GROUP + member) * DIM
    _rotate(
        q + token * q_stride + at, out + token * (KV_HEADS * GROUP * DIM) + at, member < GROUP,
        q_gains, eps, rotation, 0.0, DIM // 2, BLOCK_DIM // 2,
    )  # fmt: skip
