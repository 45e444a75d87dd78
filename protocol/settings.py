"""The resolved configuration. Nothing in it is missing, "auto" or still to be derived."""

from typing import Literal

from msgspec import Struct

from outrider.protocol.drafters import DrafterSpec, Speculation
from outrider.protocol.models import DType, ModelSpec

KvDType = Literal["float32", "bfloat16", "float16", "fp8_e4m3"]
Device = Literal["cpu", "cuda"]
KernelBackend = Literal["torch", "native", "triton"]
LogLevel = Literal["debug", "info", "warning", "error"]


def dtype_bytes(dtype: KvDType) -> int:
    return {"float32": 4, "fp8_e4m3": 1}.get(dtype, 2)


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
    model_plugin: str  # The module that builds the model; empty for a built-in family.
    tokenizer_path: str
    tokenizer_folder: str
    served_model_name: str
    chat_template: str  # Jinja source; empty for a model that cannot chat.
    eos_token_ids: tuple[int, ...]
    sampling_defaults: SamplingDefaults
    load_format: Literal["safetensors", "dummy"]
    dtype: DType
    quantization: Literal["none", "fp8", "nvfp4", "int8"]
    kv_cache_dtype: KvDType
    context_length: int
    random_seed: int

    drafter: DrafterSpec
    speculation: Speculation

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

    memory_bytes: int  # Free on the device at start-up.
    mem_fraction_static: float
    max_total_tokens: int  # A ceiling; a worker's `Capacity` has the pool's size.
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
            "quantization",
            "kv_cache_dtype",
            "context_length",
            "page_size",
            "max_running_requests",
            "chunked_prefill_size",
            "cuda_graph_bs",
            "speculation",
            "tp_size",
            "dp_size",
        )
        return {name: str(getattr(self, name)) for name in names}


class Addresses(Struct, frozen=True):
    """ZeroMQ endpoints of the two services that listen."""

    scheduler: str
    detokenizer: str
