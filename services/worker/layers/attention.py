"""Rotary, causal, grouped-query attention, over every earlier position or a window of them."""

from dataclasses import replace

from torch import Tensor

from outrider.protocol.models import GroupedSpec
from outrider.worker.kernels.interface import Batch, HeadNorms
from outrider.worker.layers.basic import Linear
from outrider.worker.layers.scope import Scope


class GroupedAttention:
    def __init__(
        self, scope: Scope, hidden: int, spec: GroupedSpec, eps: float, joined: int = 1
    ) -> None:
        """Its input is `joined` vectors of `hidden` values, side by side."""
        self.kernels, self.spec = scope.kernels, spec
        self.shapes = {
            "q_proj": (spec.heads, spec.key_dim),
            "k_proj": (spec.kv_heads, spec.key_dim),
            "v_proj": (spec.kv_heads, spec.value_dim),
        }
        sizes = {name: heads * dim for name, (heads, dim) in self.shapes.items()}
        heads = {name: heads for name, (heads, _) in self.shapes.items()}
        self.qkv = Linear(scope, joined * hidden, sizes, spec.qkv_bias, heads)
        self.output = Linear(
            scope, spec.heads * spec.value_dim, {"o_proj": hidden}, spec.output_bias
        )
        self.norms = _head_norms(scope, spec.key_dim, eps) if spec.qk_norm else None
        self.sinks = (
            scope.take("attention_sink_bias", spec.heads, precise=True) if spec.sinks else None
        )
        self.rotary = scope.caches.rotary(spec.rope)
        cache = scope.caches.keys_and_values(
            spec.kv_heads, spec.key_dim, spec.value_dim, spec.window
        )
        self.cache = replace(
            cache,
            key_scale=scope.cache_scale("k"),
            value_scale=scope.cache_scale("v"),
            first=scope.first_key,
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q = self.store(x, batch)
        heads = self.kernels.attend(q, self.cache, batch, self.spec.key_dim**-0.5, self.sinks)
        return self.output(heads.flatten(1))

    def store(self, x: Tensor, batch: Batch) -> Tensor:
        """Caches these tokens' keys and values, and returns their queries."""
        q, k, v = (
            part.view(len(x), *shape)
            for part, shape in zip(self.qkv.parts(x), self.shapes.values(), strict=True)
        )
        return self.kernels.rotate_and_store(
            q, k, v, self.norms, self.rotary, self.spec.value_gain, self.cache, batch
        )


def _head_norms(scope: Scope, dim: int, eps: float) -> HeadNorms:
    return HeadNorms(scope.take("q_norm.weight", dim), scope.take("k_norm.weight", dim), eps)
