"""The built-in families: how each one's `config.json` is read. The worker has their models."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from outrider.checkpoint.families import deepseek, granite, llama, mimo
from outrider.checkpoint.families.common import Fields
from outrider.protocol.models import ModelSpec

Reader = Callable[[Fields], ModelSpec]


class Dialect(NamedTuple):
    model_type: str
    read: Reader


DIALECTS: Mapping[str, Dialect] = {
    "LlamaForCausalLM": Dialect("llama", llama.read_llama),
    "Qwen2ForCausalLM": Dialect("qwen2", llama.read_qwen2),
    "Qwen3ForCausalLM": Dialect("qwen3", llama.read_qwen3),
    "Qwen3MoeForCausalLM": Dialect("qwen3_moe", llama.read_qwen3_moe),
    "GraniteForCausalLM": Dialect("granite", granite.read_granite),
    "GraniteMoeForCausalLM": Dialect("granitemoe", granite.read_granite_moe),
    "DeepseekV3ForCausalLM": Dialect("deepseek_v3", deepseek.read_deepseek_v3),
    "DeepseekV32ForCausalLM": Dialect("deepseek_v32", deepseek.read_deepseek_v32),
    "GlmMoeDsaForCausalLM": Dialect("glm_moe_dsa", deepseek.read_glm),
    "MiMoV2FlashForCausalLM": Dialect("mimo_v2_flash", mimo.read_mimo),
}
