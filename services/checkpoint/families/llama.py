"""Llama; Qwen2, which adds QKV biases; Qwen3, which adds norms on heads; and Qwen3 with experts."""

from outrider.checkpoint.families.common import Common, Fields, checked
from outrider.checkpoint.families.rope import read_rope
from outrider.errors import UserError
from outrider.protocol.base import Positive
from outrider.protocol.models import (
    ExpertsSpec,
    GroupedSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Routing,
)


class LlamaConfig(Common, kw_only=True):
    """The keys of Llama's config, which the families derived from it share."""

    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    mlp_bias: bool = False
    use_sliding_window: bool = False

    def attention(self, qkv_bias: bool, output_bias: bool, qk_norm: bool = False) -> GroupedSpec:
        if self.use_sliding_window:
            raise UserError("use_sliding_window is not supported")
        if (rope := read_rope(self)).partial_rotary_factor != 1:
            raise UserError(f"partial_rotary_factor is not supported for {self.model_type}")
        heads = self.num_attention_heads
        dim = self.head_dim or self.hidden_size // heads
        sizes = heads, self.num_key_value_heads or heads, dim, dim
        return GroupedSpec(*sizes, rope.rope(dim), qkv_bias, output_bias, qk_norm)

    def dense(self, attention: GroupedSpec, mlp_bias: bool = False) -> ModelSpec:
        layer = LayerSpec(attention, MlpSpec(self.intermediate_size, mlp_bias))
        return self.model([layer] * self.num_hidden_layers)


class _Qwen3Moe(LlamaConfig, kw_only=True):
    num_experts: Positive
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: tuple[int, ...] = ()


def read_llama(fields: Fields) -> ModelSpec:
    config = LlamaConfig.read(fields)
    attention = config.attention(config.attention_bias, config.attention_bias)
    return config.dense(attention, config.mlp_bias)


def read_qwen2(fields: Fields) -> ModelSpec:
    config = LlamaConfig.read(fields)
    return config.dense(config.attention(qkv_bias=True, output_bias=False))


def read_qwen3(fields: Fields) -> ModelSpec:
    config = LlamaConfig.read({"head_dim": 128, **fields})
    bias = config.attention_bias
    return config.dense(config.attention(bias, bias, qk_norm=True))


def read_qwen3_moe(fields: Fields) -> ModelSpec:
    newer = {"num_experts": fields["num_local_experts"]} if "num_local_experts" in fields else {}
    config = _Qwen3Moe.read({**newer, **fields})
    attention = config.attention(config.attention_bias, config.attention_bias, qk_norm=True)
    routing = Routing("softmax", config.num_experts_per_tok, 1, 1, config.norm_topk_prob, 1.0)
    experts = checked(
        ExpertsSpec(config.num_experts, config.moe_intermediate_size, 0, routing, choice_bias=False)
    )

    def layer(index: int) -> LayerSpec:
        dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        return LayerSpec(attention, MlpSpec(config.intermediate_size) if dense else experts)

    return config.model(map(layer, range(config.num_hidden_layers)))
