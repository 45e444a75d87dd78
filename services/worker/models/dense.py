"""Llama, Qwen2 (which adds QKV biases) and Qwen3 (which adds a norm on each query and key head)."""

from torch import Tensor

from outrider.protocol.settings import ModelSpec
from outrider.worker.kernels.interface import Batch
from outrider.worker.layers import (
    GatedMLP,
    Linear,
    PagedAttention,
    Residual,
    RMSNorm,
    Scope,
    head_norms,
    rotary_table,
)


class Attention:
    def __init__(self, scope: Scope, spec: ModelSpec, rotations: Tensor) -> None:
        self.dim = dim = spec.head_dim
        self.heads = [spec.heads, spec.kv_heads, spec.kv_heads]
        sizes = {f"{part}_proj": heads * dim for part, heads in zip("qkv", self.heads, strict=True)}
        self.qkv = Linear(scope, spec.hidden_size, sizes, spec.qkv_bias)
        norms = head_norms(scope, dim, spec.norm_eps) if spec.qk_norm else None
        self.attend = PagedAttention(scope, spec.kv_heads, dim, rotations, norms)
        self.output = Linear(
            scope, spec.heads * dim, {"o_proj": spec.hidden_size}, spec.output_bias
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (
            self.qkv(x).view(len(x), sum(self.heads), self.dim).split_with_sizes(self.heads, 1)
        )
        return self.output(self.attend(q, k, v, batch).flatten(1))


class Block:
    def __init__(self, scope: Scope, spec: ModelSpec, rotations: Tensor) -> None:
        hidden = spec.hidden_size
        self.attention_norm = RMSNorm(scope / "input_layernorm", hidden, spec.norm_eps)
        self.attention = Attention(scope / "self_attn", spec, rotations)
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm", hidden, spec.norm_eps)
        self.mlp = GatedMLP(scope / "mlp", hidden, spec.intermediate_size, spec.mlp_bias)

    def __call__(self, stream: Residual, batch: Batch) -> None:
        stream.add(self.attention(stream.normed(self.attention_norm), batch))
        stream.add(self.mlp(stream.normed(self.mlp_norm)))


class DenseModel:
    def __init__(self, scope: Scope, spec: ModelSpec) -> None:
        body, hidden, vocab = scope / "model", spec.hidden_size, spec.vocab_size
        rotations = rotary_table(scope, spec.head_dim, spec.rope_theta, spec.rope_scaling)
        self.embedding = Linear(body, hidden, {"embed_tokens": vocab})
        self.blocks = [Block(body / "layers" / i, spec, rotations) for i in range(spec.layers)]
        self.norm = RMSNorm(body / "norm", hidden, spec.norm_eps)
        tied = spec.tied_embeddings
        self.head = self.embedding if tied else Linear(scope, hidden, {"lm_head": vocab})
        scope.weights.finish(unused=["rotary_emb.inv_freq", "lm_head.weight"])

    def hidden_states(self, batch: Batch) -> Tensor:
        stream = Residual(self.embedding.look_up(batch.token_ids))
        for block in self.blocks:
            block(stream, batch)
        return stream.normed(self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)
