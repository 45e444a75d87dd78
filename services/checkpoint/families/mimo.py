"""MiMo-V2-Flash: a few global layers among sliding-window ones, which have keys of their own."""

from msgspec.structs import replace

from outrider.checkpoint.families.common import Fields, PositiveFloat, SigmoidExperts
from outrider.checkpoint.families.rope import read_rope
from outrider.protocol.base import Positive
from outrider.protocol.models import GroupedSpec, LayerSpec, MlpSpec, ModelSpec, MtpLayout

MTP_LAYERS = 3  # The published config does not say; a weight index does.


class _Mimo(SigmoidExperts, kw_only=True):
    hybrid_layer_pattern: list[int]
    moe_layer_freq: list[int]
    num_key_value_heads: Positive
    head_dim: Positive
    v_head_dim: Positive
    swa_num_attention_heads: Positive
    swa_num_key_value_heads: Positive
    swa_head_dim: Positive
    swa_v_head_dim: Positive
    swa_rope_theta: PositiveFloat
    sliding_window: Positive
    sliding_window_size: Positive | None = None
    attention_value_scale: PositiveFloat = 1.0
    add_swa_attention_sink_bias: bool = False
    add_full_attention_sink_bias: bool = False
    layernorm_epsilon: PositiveFloat = 1e-5


def read_mimo(fields: Fields) -> ModelSpec:
    c = _Mimo.read({"num_nextn_predict_layers": MTP_LAYERS, **fields})
    whole = GroupedSpec(
        *(c.num_attention_heads, c.num_key_value_heads, c.head_dim, c.v_head_dim),
        rope=read_rope(c).rope(c.head_dim),
        qkv_bias=c.attention_bias,
        value_gain=c.attention_value_scale,
        sinks=c.add_full_attention_sink_bias,
    )
    sliding = GroupedSpec(
        *(c.swa_num_attention_heads, c.swa_num_key_value_heads, c.swa_head_dim, c.swa_v_head_dim),
        rope=read_rope(c, "sliding_attention", rope_theta=c.swa_rope_theta).rope(c.swa_head_dim),
        qkv_bias=c.attention_bias,
        value_gain=c.attention_value_scale,
        sinks=c.add_swa_attention_sink_bias,
        # As in transformers and SGLang, `sliding_window_size` does not count the query's own key.
        window=c.sliding_window_size + 1 if c.sliding_window_size else c.sliding_window,
    )
    patterns = (
        c.per_layer(name, getattr(c, name)) for name in ("hybrid_layer_pattern", "moe_layer_freq")
    )
    model = c.model(
        LayerSpec(
            sliding if slides else whole, c.experts() if moe else MlpSpec(c.intermediate_size)
        )
        for slides, moe in zip(*patterns, strict=True)
    )
    mtp = MtpLayout(
        LayerSpec(sliding, MlpSpec(c.intermediate_size)),
        prefix="model.mtp.layers",
        first=0,
        mlp_norm="pre_mlp_layernorm",
        final_norm="final_layernorm",
        chained=False,
    )
    return replace(model, norm_eps=c.layernorm_epsilon, mtp=mtp)
