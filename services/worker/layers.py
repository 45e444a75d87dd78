"""The layers that models are made of. Each loads its own tensors and calls the kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from outrider.protocol.settings import RopeScaling
from outrider.worker.kernels.interface import Batch, HeadNorms, Kernels
from outrider.worker.rope import rotations
from outrider.worker.weights import Weights


@dataclass(frozen=True, slots=True)
class Scope:
    """All that a layer is built from. `scope / "mlp"` steps into the checkpoint's names."""

    kernels: Kernels
    weights: Weights
    cache_slots: int
    cache_dtype: torch.dtype
    positions: int
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def take(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(self.prefix + name, *shape)


class Linear:
    """One or more projections of the same input, stacked into one matmul."""

    def __init__(
        self, scope: Scope, inputs: int, outputs: Mapping[str, int], bias: bool = False
    ) -> None:
        def stacked(kind: str, *tail: int) -> Tensor:
            parts = [scope.take(f"{name}.{kind}", size, *tail) for name, size in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        self.kernels = scope.kernels
        self.matrix = self.kernels.pack(
            stacked("weight", inputs), stacked("bias") if bias else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.matrix)

    def look_up(self, token_ids: Tensor) -> Tensor:
        """Uses the matrix as an embedding table."""
        return self.kernels.embed(self.matrix, token_ids)


class RMSNorm:
    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.kernels = kernels = scope.kernels
        weight = scope.take("weight", width)
        self.weight = weight.to(kernels.device, kernels.activation_dtype, copy=True)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class Residual:
    """The residual stream. An addition waits for the next norm, and one kernel does both."""

    def __init__(self, hidden: Tensor) -> None:
        self._hidden = hidden
        self._updates: list[Tensor] = []

    def add(self, update: Tensor) -> None:
        assert not self._updates, "two additions without a norm between them"
        self._updates.append(update)

    def normed(self, norm: RMSNorm) -> Tensor:
        if not self._updates:
            return norm(self._hidden)
        return norm.kernels.add_rms_norm(self._updates.pop(), self._hidden, norm.weight, norm.eps)


class GatedMLP:
    def __init__(self, scope: Scope, hidden: int, inner: int, bias: bool) -> None:
        self.kernels = scope.kernels
        self.gate_up = Linear(scope, hidden, {"gate_proj": inner, "up_proj": inner}, bias)
        self.down = Linear(scope, inner, {"down_proj": hidden}, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.silu_mul(self.gate_up(x)))


class PagedAttention:
    """Rotary, causal, grouped-query attention over this layer's own cache."""

    def __init__(
        self, scope: Scope, kv_heads: int, dim: int, rotations: Tensor, norms: HeadNorms | None
    ) -> None:
        self.kernels = scope.kernels
        self.cache = self.kernels.allocate_cache(
            scope.cache_slots, kv_heads, dim, scope.cache_dtype
        )
        self.rotations = rotations
        self.norms = norms
        self.scale: float = dim**-0.5

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        q = self.kernels.rotate_and_store(q, k, v, self.norms, self.rotations, self.cache, batch)
        return self.kernels.attend(q, self.cache, batch, self.scale)


def head_norms(scope: Scope, dim: int, eps: float) -> HeadNorms:
    q, k = (RMSNorm(scope / name, dim, eps).weight for name in ("q_norm", "k_norm"))
    return HeadNorms(q, k, eps)


def rotary_table(scope: Scope, dim: int, theta: float, scaling: RopeScaling) -> Tensor:
    return rotations(dim, theta, scaling, scope.positions).to(scope.kernels.device)
