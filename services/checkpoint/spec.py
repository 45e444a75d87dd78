"""`config.json` in its several spellings, read into a `ModelSpec`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, assert_never

import msgspec

from outrider.checkpoint.files import without_nulls
from outrider.errors import UserError
from outrider.protocol.base import Positive
from outrider.protocol.settings import (
    DType,
    LinearScaling,
    Llama3Scaling,
    ModelSpec,
    RopeScaling,
    Unscaled,
    YarnScaling,
)

PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]


class _Config(msgspec.Struct):
    """Defaults are those of the transformers classes, which saved files may rely on."""

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    max_position_embeddings: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    partial_rotary_factor: float = 1.0
    dtype: str = ""
    torch_dtype: str = "float32"


class _Rope(msgspec.Struct):
    rope_theta: PositiveFloat
    original_max_position_embeddings: Positive
    partial_rotary_factor: float
    rope_type: str
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


@dataclass(frozen=True, slots=True)
class _Family:
    architecture: str
    biases: Callable[[_Config], tuple[bool, bool, bool]]  # On QKV, attention's output, the MLP.
    head_dim: Callable[[_Config], int] = lambda c: c.hidden_size // c.num_attention_heads
    qk_norm: bool = False


_FAMILIES = {
    "llama": _Family(
        "LlamaForCausalLM", lambda c: (c.attention_bias, c.attention_bias, c.mlp_bias)
    ),
    "qwen2": _Family("Qwen2ForCausalLM", lambda _: (True, False, False)),
    "qwen3": _Family(
        "Qwen3ForCausalLM",
        lambda c: (c.attention_bias, c.attention_bias, False),
        head_dim=lambda _: 128,
        qk_norm=True,
    ),
}
_DTYPES: dict[str, DType] = {"float32": "float32", "bfloat16": "bfloat16", "float16": "float16"}


def read_spec(fields: dict[str, Any], source: str) -> ModelSpec:
    try:
        return _read_spec(fields)
    except (msgspec.ValidationError, UserError) as error:
        raise UserError(f"{source}: {error}") from None


def _read_spec(fields: dict[str, Any]) -> ModelSpec:
    model_type = str(fields.get("model_type", "")).lower()
    family = _FAMILIES.get(model_type)
    named = msgspec.convert(fields.get("architectures", []), list[str])
    if family is None or (named and family.architecture not in named):
        supported = ", ".join(known.architecture for known in _FAMILIES.values())
        raise UserError(
            f"unsupported architecture {named[0] if named else ''!r} "
            f"(model_type {model_type!r}); supported: {supported}"
        )
    if "quantization_config" in fields:
        raise UserError("quantised checkpoints (quantization_config) are not supported")
    config = msgspec.convert(fields, _Config, strict=False)
    if config.hidden_act.lower() != "silu":
        raise UserError(f"hidden_act {config.hidden_act!r} is not supported, only 'silu'")
    if config.use_sliding_window:
        raise UserError("use_sliding_window is not supported")
    kv_heads = config.num_key_value_heads or config.num_attention_heads
    if config.num_attention_heads % kv_heads:
        raise UserError("num_attention_heads is not a multiple of num_key_value_heads")
    head_dim = config.head_dim or family.head_dim(config)
    if head_dim < 2 or head_dim % 2:
        raise UserError(f"head_dim is {head_dim}, but rotary embeddings need an even size")
    dtype = (config.dtype or config.torch_dtype).lower().removeprefix("torch.")
    if dtype not in _DTYPES:
        raise UserError(f"dtype {dtype!r} is not supported, only {', '.join(_DTYPES)}")
    rope = _read_rope(config)
    scaling = _scaling(rope)
    qkv_bias, output_bias, mlp_bias = family.biases(config)
    return ModelSpec(
        architecture=family.architecture,
        model_type=model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        rope_theta=rope.rope_theta,
        rope_scaling=scaling,
        max_positions=_max_positions(config.max_position_embeddings, scaling),
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        mlp_bias=mlp_bias,
        qk_norm=family.qk_norm,
        dtype=_DTYPES[dtype],
    )


def _read_rope(config: _Config) -> _Rope:
    given = without_nulls(config.rope_parameters) | without_nulls(config.rope_scaling)
    kinds = (
        part.get(name)
        for part in (config.rope_scaling, config.rope_parameters)
        for name in ("rope_type", "type")
    )
    inherited = {
        "rope_theta": config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
        "partial_rotary_factor": config.partial_rotary_factor,
    }
    kind = {"rope_type": next(filter(None, kinds), "default")}
    rope = msgspec.convert(inherited | given | kind, _Rope, strict=False)
    if rope.partial_rotary_factor != 1:
        raise UserError("partial_rotary_factor is not supported")
    if "factor" not in given:
        rope.factor = config.max_position_embeddings / rope.original_max_position_embeddings
    return rope


def _scaling(rope: _Rope) -> RopeScaling:
    original = rope.original_max_position_embeddings
    match rope.rope_type.lower():
        case "default" | "dynamic":  # Dynamic scaling starts only past the context that we allow.
            return Unscaled()
        case "linear":
            return LinearScaling(rope.factor)
        case "llama3":
            return Llama3Scaling(rope.factor, rope.low_freq_factor, rope.high_freq_factor, original)
        case "yarn":
            gain = _yarn_gain(rope) if rope.attention_factor is None else rope.attention_factor
            return YarnScaling(
                rope.factor, original, rope.beta_fast, rope.beta_slow, gain, rope.truncate
            )
        case other:
            raise UserError(
                f"RoPE scaling {other!r} is not supported, only linear, dynamic, llama3 and yarn"
            )


def _yarn_gain(rope: _Rope) -> float:
    slope = 0.1 * math.log(max(rope.factor, 1.0))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + slope * rope.mscale) / (1 + slope * rope.mscale_all_dim)
    return 1 + slope


def _max_positions(stated: int, scaling: RopeScaling) -> int:
    """Qwen's instructions add YaRN to a config without raising max_position_embeddings."""
    match scaling:
        case YarnScaling():
            return max(stated, int(scaling.factor * scaling.original_positions))
        case Unscaled() | LinearScaling() | Llama3Scaling():
            return stated
        case _:
            assert_never(scaling)
