"""Types for kernels' parameters, and arithmetic that the interpreter would otherwise get wrong."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language import constexpr

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor

INTERPRETED = constexpr(triton.knobs.runtime.interpret)
INFINITY = constexpr(float("inf"))


@triton.jit
def narrow(x: Value, dtype: constexpr) -> Value:
    """From float32, to nearest. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = tl.where(x == x, nearest, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def put(to: Pointer, x: Value, mask: Value) -> None:
    tl.store(to, narrow(x, to.dtype.element_ty), mask)


@triton.jit
def dot(a: Value, b: Value, sums: Value) -> Value:
    """sums + a @ b, never in TF32.

    The interpreter would multiply bfloat16's bits as integers. In float32, its BLAS rounds a row by
    its place in the tile, which no GPU does.
    """
    if b.dtype != a.dtype:
        b = narrow(b.to(tl.float32), a.dtype)
    if INTERPRETED:
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        sums = tl.dot(a, b, sums.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums
