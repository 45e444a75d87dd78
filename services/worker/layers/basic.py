"""Projections, norms, the residual stream and the gated MLP."""

from collections.abc import Callable, Mapping

from torch import Tensor

from outrider.protocol.models import MlpSpec
from outrider.worker.layers.scope import Scope


class Linear:
    """One or more projections of the same input, stacked into one matmul.

    `heads` says how many some of them have, since FP8 blocks may restart at each head.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool = False,
        heads: Mapping[str, int] = {},
        precise: bool = False,
    ) -> None:
        stack = [scope.source(n, size, inputs, heads.get(n, 1)) for n, size in outputs.items()]
        biases = [scope.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        self.kernels = scope.kernels
        self.sizes = list(outputs.values())
        self.matrix = scope.loader.matrix([stack], biases, precise)

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.matrix)

    def parts(self, x: Tensor) -> tuple[Tensor, ...]:
        return self(x).split_with_sizes(self.sizes, 1)

    def look_up(self, token_ids: Tensor) -> Tensor:
        """Uses the matrix as an embedding table."""
        return self.kernels.embed(self.matrix, token_ids)


class RMSNorm:
    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.kernels = scope.kernels
        self.weight = scope.take("weight", width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class Residual:
    """The residual stream. An addition waits for the next norm, and one kernel does both."""

    def __init__(self, hidden: Tensor) -> None:
        self._hidden = hidden
        self._updates: list[Tensor] = []
        self._watchers: list[Callable[[Tensor], None]] = []

    def add(self, update: Tensor) -> None:
        assert not self._updates, "two additions without a norm between them"
        self._updates.append(update)

    def normed(self, norm: RMSNorm) -> Tensor:
        hidden, updates = self._hidden, self._updates
        out = (
            norm.kernels.add_rms_norm(updates.pop(), hidden, norm.weight, norm.eps)
            if updates
            else norm(hidden)
        )
        while self._watchers:
            self._watchers.pop()(hidden)
        return out

    def watch(self, watcher: Callable[[Tensor], None]) -> None:
        """Shows it the sum at the next norm. Later additions change that tensor in place."""
        self._watchers.append(watcher)


class GatedMLP:
    def __init__(self, scope: Scope, hidden: int, spec: MlpSpec) -> None:
        self.kernels = scope.kernels
        self.gate_up = Linear(
            scope, hidden, {"gate_proj": spec.width, "up_proj": spec.width}, spec.bias
        )
        self.down = Linear(scope, spec.width, {"down_proj": hidden}, spec.bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.silu_mul(self.gate_up(x)))
