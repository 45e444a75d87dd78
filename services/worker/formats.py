"""The forms that a weight matrix takes, plain or quantised, before a back end lays it out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP8_SCALE_ROWS = 16  # Published blocks, and the heads at which some restart, are multiples of it.
_FP4_SIZES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


@dataclass(frozen=True, slots=True)
class Format:
    """A weight is its value, times the scale of its block of columns, times its row's gain."""

    name: Literal["plain", "fp8", "int8", "nvfp4"]
    values: torch.dtype
    scales: torch.dtype = torch.float32
    block: int = 1
    scale_rows: int = 1  # Each run of this many rows has the same scales, which are kept once.

    @property
    def bytes_per_weight(self) -> float:
        values, scales, _ = self.widths(self.block * 2)
        scale_bytes = scales * self.scales.itemsize / self.scale_rows
        return (values * self.values.itemsize + scale_bytes) / (self.block * 2)

    def widths(self, inputs: int) -> tuple[int, int, int]:
        """How many values, scales and gains a row has."""
        if self.name == "nvfp4":
            return inputs // 2, inputs // self.block, 1
        return inputs, 0 if self.name == "plain" else -(-inputs // self.block), 0

    def spans(self, columns: range) -> tuple[slice, slice]:
        """Where the values of these columns lie in a row, and where their scales do."""
        packed = 2 if self.name == "nvfp4" else 1
        values = slice(columns.start // packed, columns.stop // packed)
        return values, slice(columns.start // self.block, -(-columns.stop // self.block))


INT8 = Format("int8", torch.int8, block=128)
NVFP4 = Format("nvfp4", torch.uint8, FP8, block=16)  # The even column is in the low four bits.


def plain(dtype: torch.dtype) -> Format:
    return Format("plain", dtype)


def block_fp8(columns: int = 128) -> Format:
    return Format("fp8", FP8, block=columns, scale_rows=FP8_SCALE_ROWS)


@dataclass(frozen=True, slots=True)
class Rows:
    """Some rows of a matrix. Each tensor has a row for each of them, which may be empty."""

    format: Format
    values: Tensor
    scales: Tensor
    gains: Tensor

    @staticmethod
    def of(values: Tensor) -> "Rows":
        none = values.new_empty(len(values), 0, dtype=torch.float32)
        return Rows(plain(values.dtype), values, none, none)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(part.tensors for part in parts), strict=True)
        return Rows(parts[0].format, *map(torch.cat, columns))

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.values, self.scales, self.gains

    def __getitem__(self, rows: slice | Tensor) -> "Rows":
        return Rows(self.format, *(tensor[rows] for tensor in self.tensors))

    def columns(self, span: range) -> "Rows":
        """With the scales of the blocks that they touch."""
        values, scales = self.format.spans(span)
        return Rows(self.format, self.values[:, values], self.scales[:, scales], self.gains)

    def weights(self) -> Tensor:
        """In float32, unless they are plain."""
        if self.format.name == "plain":
            return self.values
        if self.format.name == "nvfp4":
            codes = torch.stack([self.values & 15, self.values >> 4], -1).flatten(1)
            table = self.gains.new_tensor([*_FP4_SIZES, *(-size for size in _FP4_SIZES)])
            values, scales = table[codes.int()], self.scales.float() * self.gains
        else:
            values, scales = self.values.float(), self.scales
        return values * scales.repeat_interleave(self.format.block, 1)[:, : values.shape[1]]

    def to(self, format: Format) -> "Rows":
        if format == self.format:
            return self
        if format.name == "plain":
            return Rows.of(self.weights().to(format.values))
        return _quantised(self.weights().float(), format)


def _quantised(weights: Tensor, format: Format) -> Rows:
    """Each block is scaled so that its largest weight becomes the format's largest value."""
    count, inputs = weights.shape
    blocks = F.pad(weights, (0, -inputs % format.block)).view(count, -1, format.block)
    peaks = blocks.abs().amax(-1).clamp(min=1e-30)
    gains = weights.new_empty(count, 0)
    if format.name == "int8":
        scales = peaks / 127
        values = (blocks / scales[..., None]).round_().to(torch.int8)
    elif format.name == "fp8":
        runs = F.max_pool1d(peaks.T, format.scale_rows, ceil_mode=True).T
        scales = runs.repeat_interleave(format.scale_rows, 0)[:count] / FP8_MAX
        values = (blocks / scales[..., None]).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    else:
        gains = peaks.amax(1, keepdim=True) / (_FP4_SIZES[-1] * FP8_MAX)
        scales = (peaks / (_FP4_SIZES[-1] * gains)).clamp(2**-9, FP8_MAX).to(FP8)
        sizes, scaled = weights.new_tensor(_FP4_SIZES), blocks / (scales.float() * gains)[..., None]
        codes = torch.bucketize(scaled.abs(), (sizes[1:] + sizes[:-1]) / 2) + 8 * (scaled < 0)
        values = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return Rows(format, values.flatten(1)[:, : format.widths(inputs)[0]], scales, gains)
