"""The resolved configuration. Nothing in it is missing, "auto" or still to be derived."""

from typing import Literal

from msgspec import Struct

DType = Literal["float32", "bfloat16", "float16"]
Device = Literal["cpu", "cuda"]
KernelBackend = Literal["torch", "native", "triton"]
LogLevel = Literal["debug", "info", "warning", "error"]


def dtype_bytes(dtype: DType) -> int:
    return 4 if dtype == "float32" else 2


class Unscaled(Struct, frozen=True, tag="default"):
    pass


class LinearScaling(Struct, frozen=True, tag="linear"):
    factor: float


class Llama3Scaling(Struct, frozen=True, tag="llama3"):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


class YarnScaling(Struct, frozen=True, tag="yarn"):
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    attention_factor: float
    truncate: bool


RopeScaling = Unscaled | LinearScaling | Llama3Scaling | YarnScaling


class ModelSpec(Struct, frozen=True):
    """What `config.json` says, in one spelling."""

    architecture: str
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling
    max_positions: int
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    dtype: DType

    @property
    def matrix_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        per_layer = attention + 3 * self.intermediate_size
        return self.hidden_size * (self.layers * per_layer + embeddings)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


class SamplingDefaults(Struct, frozen=True):
    """For fields that a request leaves out."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float


class Settings(Struct, frozen=True):
    """Fields that come from a flag carry its name; `/server_info` shows them all."""

    model_path: str
    model_folder: str
    fingerprint: str
    model: ModelSpec
    tokenizer_path: str
    tokenizer_folder: str
    served_model_name: str
    chat_template: str  # Jinja source; empty for a model that cannot chat.
    eos_token_ids: tuple[int, ...]
    sampling_defaults: SamplingDefaults
    load_format: Literal["safetensors", "dummy"]
    dtype: DType
    kv_cache_dtype: DType
    context_length: int
    random_seed: int

    host: str
    port: int
    stream_interval: int
    incremental_streaming_output: bool
    max_queued_requests: int

    device: Device
    base_gpu_id: int
    kernel_backend: KernelBackend
    enable_deterministic_inference: bool
    cpu_threads: int
    cuda_graph_bs: tuple[int, ...]  # Padded sizes of recorded decode steps, ascending.
    tp_size: int
    dp_size: int

    mem_fraction_static: float
    max_total_tokens: int
    page_size: int
    max_running_requests: int
    chunked_prefill_size: int
    disable_radix_cache: bool
    disable_overlap_schedule: bool
    check_invariants: bool

    log_level: LogLevel
    log_requests: bool
    decode_log_interval: int

    def agreed(self) -> dict[str, str]:
        """The values that two services must share to work together."""
        names = (
            "fingerprint",
            "dtype",
            "kv_cache_dtype",
            "context_length",
            "page_size",
            "max_running_requests",
            "chunked_prefill_size",
            "cuda_graph_bs",
            "tp_size",
            "dp_size",
        )
        return {name: str(getattr(self, name)) for name in names}


class Addresses(Struct, frozen=True):
    """ZeroMQ endpoints of the two services that listen."""

    scheduler: str
    detokenizer: str
