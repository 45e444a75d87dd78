"""A matmul whose rows do not depend on each other: one tile shape, and k is never split."""

import triton
import triton.language as tl
from triton.language import constexpr

from outrider.worker.kernels.triton.common import Pointer, Value, dot, put

BAND = constexpr(16)  # Row tiles that take a column of weights in turn, while it is in L2.


@triton.jit(do_not_specialize=["rows"])
def linear(
    x: Pointer, stride: Value, weight: Pointer, bias: Pointer | None, out: Pointer, rows: Value,
    OUTPUTS: constexpr, INPUTS: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    per_band = BAND * tl.cdiv(OUTPUTS, BLOCK_N)
    top, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(BAND, tl.cdiv(rows, BLOCK_M) - top)
    m = ((top + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n = (within // height * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + m * stride + k[None, :], (m < rows) & (k[None, :] < INPUTS), 0.0)
        b = tl.load(weight + n * INPUTS + k[:, None], (n < OUTPUTS) & (k[:, None] < INPUTS), 0.0)
        sums = dot(a, b, sums)
    if bias is not None:
        sums += tl.load(bias + n, n < OUTPUTS, 0.0).to(tl.float32)
    put(out + m * OUTPUTS + n, sums, (m < rows) & (n < OUTPUTS))
