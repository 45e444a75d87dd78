"""Every flag of `outrider serve`. Parsing, `--help` and docs/flags.md all come from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from outrider.config import values
from outrider.config.values import integer, one_of, text

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Flag(Generic[T]):
    """Its names are SGLang's first, then aliases."""

    names: str
    read: Callable[[str], T]
    default: str  # For people: `resolve` derives the value.
    help: str
    takes: Literal["nothing", "one", "several"] = "one"
    opposites: str = ""  # Spellings of a switch that turn it off.

    @property
    def name(self) -> str:
        return self.names.split()[0]


def switch(names: str, help: str, opposites: str = "") -> Flag[bool]:
    return Flag(names, values.boolean, "off", help, "nothing", opposites)


MODEL_PATH = Flag(
    "--model-path --model", text, "required", "A folder or hub id; also the first argument."
)
TOKENIZER_PATH = Flag(
    "--tokenizer-path --tokenizer", text, "the model", "Folder or hub id of the tokenizer."
)
REVISION = Flag("--revision", text, "main", "Branch, tag or commit of a model on the hub.")
SERVED_MODEL_NAME = Flag("--served-model-name", text, "the model path", "Its name in the API.")
LOAD_FORMAT = Flag(
    "--load-format",
    one_of("safetensors", "dummy", auto="safetensors"),
    "safetensors",
    "`safetensors`, or `dummy` for random weights.",
)
_DTYPE_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16"}
_DTYPE_ALIASES |= {"float": "float32", "fp32": "float32"}
_DTYPES = "auto", "bfloat16", "float16", "float32"
DTYPE = Flag(
    "--dtype",
    one_of(*_DTYPES, **_DTYPE_ALIASES),
    "the checkpoint's",
    "Weight type: `bfloat16`, `float16` or `float32`.",
)
QUANTIZATION = Flag(
    "--quantization -q",
    one_of("int8", "fp8", "nvfp4", modelopt_fp4="nvfp4", modelopt="nvfp4"),
    "the checkpoint's",
    "`int8` quantises a plain checkpoint while it loads; `fp8` and `nvfp4` need no flag.",
)
EXTERNAL_MODEL_PACKAGE = Flag(
    "--external-model-package",
    text,
    "`SGLANG_EXTERNAL_MODEL_PACKAGE`",
    "A package that adds or replaces models.",
)
CONTEXT_LENGTH = Flag(
    "--context-length --max-model-len",
    integer(2),
    "the checkpoint's",
    "Limit on prompt plus output tokens.",
)
MODEL_OVERRIDES = Flag(
    "--json-model-override-args --hf-overrides",
    values.json_object,
    "none",
    "JSON object whose keys replace those of `config.json`.",
)
CHAT_TEMPLATE = Flag(
    "--chat-template", text, "the checkpoint's", "A Jinja file, or the template's own text."
)
SAMPLING_DEFAULTS = Flag(
    "--sampling-defaults --generation-config",
    one_of("model", "openai", auto="model", vllm="openai"),
    "model",
    "`model` takes omitted sampling fields from `generation_config.json`; `openai` does not.",
)
RANDOM_SEED = Flag(
    "--random-seed --seed",
    integer(0, 2**63 - 1),
    "random",
    "Seeds the sequence of seeds given to requests that bring none.",
)

HOST = Flag("--host", text, "127.0.0.1", "Address to listen on.")
PORT = Flag("--port", integer(0, 65535), "30000", "HTTP port; 0 picks a free one.")
STREAM_INTERVAL = Flag("--stream-interval", integer(1), "1", "Tokens to gather for each event.")
INCREMENTAL_STREAMING = switch(
    "--incremental-streaming-output", "`/generate` events carry only what is new."
)
MAX_QUEUED_REQUESTS = Flag(
    "--max-queued-requests --max-num-queued-reqs",
    integer(0, 32768),
    "4096",
    "Requests that may wait beyond the running limit; more get 503.",
)

DEVICE = Flag(
    "--device",
    one_of("auto", "cpu", "cuda"),
    "detected",
    "`cpu`, or `cuda` for NVIDIA and AMD GPUs.",
)
BASE_GPU_ID = Flag(
    "--base-gpu-id", integer(0, 1023), "0", "Rank r uses this GPU plus r, among the visible ones."
)
KERNEL_BACKEND = Flag(
    "--kernel-backend",
    one_of("auto", "native", "triton", "torch"),
    "the device's fastest",
    "`native` (C++, for CPUs), `triton` (for GPUs) or `torch` (the reference).",
)
DETERMINISTIC = switch(
    "--enable-deterministic-inference",
    "Batch-invariant, slower `triton` kernels. The `native` kernels always are.",
)
CPU_THREADS = Flag(
    "--cpu-threads", integer(1, 1024), "every allowed core", "Threads that run CPU kernels."
)
DISABLE_GRAPHS = switch(
    "--disable-cuda-graph --disable-decode-cuda-graph --enforce-eager",
    "Do not record and replay decode steps (on a CPU too).",
)
GRAPH_MAX_SIZE = Flag(
    "--cuda-graph-max-bs --cuda-graph-max-bs-decode --max-cudagraph-capture-size",
    integer(1),
    "the request limit, up to 256",
    "Most rows in a recorded decode step.",
)
GRAPH_SIZES = Flag(
    "--cuda-graph-bs --cuda-graph-bs-decode --cudagraph-capture-sizes",
    values.sizes,
    "by device",
    "Row counts that decode steps are padded to and recorded at.",
    "several",
)

MEM_FRACTION = Flag(
    "--mem-fraction-static --gpu-memory-utilization",
    values.fraction,
    "CPU: the weights and half of the rest; GPU: what steps and graphs leave, up to 0.9",
    "Share of the free memory for weights and KV.",
)
MAX_TOTAL_TOKENS = Flag(
    "--max-total-tokens", integer(2), "what fits", "Ceiling on the KV pool, in tokens."
)
MAX_TOTAL_PAGES = Flag(
    "--num-gpu-blocks-override", integer(1), "what fits", "The same ceiling, in pages."
)
KV_CACHE_DTYPE = Flag(
    "--kv-cache-dtype",
    one_of(*_DTYPES, "fp8_e4m3", fp8="fp8_e4m3", **_DTYPE_ALIASES),
    "as `--dtype`",
    "Type of cached keys and values: one of `--dtype`'s, or `fp8_e4m3`.",
)
PAGE_SIZE = Flag("--page-size --block-size", integer(1, 65536), "16", "Tokens in a KV page.")
MAX_RUNNING_REQUESTS = Flag(
    "--max-running-requests --max-num-seqs",
    integer(1, 32768),
    "from the KV pool; CPU: up to 64, GPU: up to 512",
    "Requests computed at once.",
)
CHUNKED_PREFILL_SIZE = Flag(
    "--chunked-prefill-size --max-num-batched-tokens",
    integer(-1),
    "CPU: 512, GPU: 8192",
    "Prompt tokens in a step, beside its decode rows; -1 means the context length.",
)
MAX_PREFILL_TOKENS = Flag(
    "--max-prefill-tokens", integer(1), "none", "A ceiling on `--chunked-prefill-size`."
)
DISABLE_RADIX_CACHE = switch(
    "--disable-radix-cache --no-enable-prefix-caching",
    "Do not reuse the KV of common prefixes.",
    "--enable-prefix-caching",
)
DISABLE_OVERLAP = switch(
    "--disable-overlap-schedule --no-async-scheduling",
    "Plan a step only once the previous one has ended.",
    "--async-scheduling",
)

MOST_DRAFTS = 31
SPECULATIVE_ALGORITHM = Flag(
    "--speculative-algorithm",
    values.choice({name: name.upper() for name in ("eagle", "eagle3", "nextn", "ngram", "none")}),
    "the draft's own kind, or none",
    "`EAGLE`, `EAGLE3`, `NEXTN` or `NGRAM`. `EAGLE` without a draft path uses the MTP layers.",
)
DRAFT_PATH = Flag(
    "--speculative-draft-model-path --speculative-draft-model --speculative-draft",
    text,
    "none",
    "Folder or hub id of an EAGLE or EAGLE-3 head.",
)
DRAFT_REVISION = Flag(
    "--speculative-draft-model-revision", text, "main", "Its branch, tag or commit on the hub."
)
DRAFT_QUANTIZATION = Flag(
    "--speculative-draft-model-quantization",
    one_of("int8", "unquant"),
    "`int8` with `--quantization int8`, or for a 16-bit head on `native`",
    "`int8` quantises the drafter's plain weights while they load; `unquant` does not.",
)
SPECULATIVE_STEPS = Flag(
    "--speculative-num-steps",
    integer(1, MOST_DRAFTS),
    "3; `NGRAM`: 7",
    "The most tokens to draft for a step.",
)
SPECULATIVE_TOKENS = Flag(
    "--speculative-num-draft-tokens",
    integer(2, MOST_DRAFTS + 1),
    "the steps plus 1",
    "The most positions to verify in a step.",
)
SPECULATIVE_TOPK = Flag(
    "--speculative-eagle-topk", integer(1), "1", "Only 1 is accepted: drafts are chains."
)
NGRAM_SHORTEST = Flag(
    "--speculative-ngram-min-match-window-size",
    integer(1, 32),
    "1",
    "The fewest tokens that `NGRAM` must match.",
)
NGRAM_LONGEST = Flag(
    "--speculative-ngram-max-match-window-size",
    integer(1, 32),
    "12",
    "The most tokens that `NGRAM` compares.",
)
MULTI_LAYER = switch(
    "--enable-multi-layer-eagle", "Draft with one MTP layer for each position, as MiMo always does."
)
DISABLE_ADAPTIVE = switch(
    "--disable-adaptive-speculation", "Always draft the most, whatever it gains or costs."
)
SPECULATIVE_CONFIG = Flag(
    "--speculative-config -sc",
    values.json_object,
    "none",
    "vLLM's JSON object: `method`, `model`, `revision`, `quantization`, `num_speculative_tokens`, "
    "`prompt_lookup_min`, `prompt_lookup_max`. Also as `--speculative-config.KEY VALUE`.",
)

CONFIG = Flag("--config", text, "none", "YAML file of flags; the command line overrides it.")
LOG_LEVEL = Flag(
    "--log-level",
    one_of("debug", "info", "warning", "error", warn="warning", critical="error"),
    "info",
    "`debug`, `info`, `warning` or `error`.",
)
LOG_REQUESTS = switch(
    "--log-requests --enable-log-requests", "Log each request's id and counts, without its text."
)
DECODE_LOG_INTERVAL = Flag(
    "--decode-log-interval", integer(1), "40", "Decode steps between statistics lines."
)
CHECK_INVARIANTS = switch(
    "--check-invariants", "Audit every page after every step; slow, for debugging."
)

SECTIONS: Mapping[str, tuple[Flag[Any], ...]] = {
    "Model": (
        MODEL_PATH, TOKENIZER_PATH, REVISION, SERVED_MODEL_NAME, LOAD_FORMAT, DTYPE, QUANTIZATION,
        CONTEXT_LENGTH, MODEL_OVERRIDES, EXTERNAL_MODEL_PACKAGE, CHAT_TEMPLATE, SAMPLING_DEFAULTS,
        RANDOM_SEED,
    ),
    "HTTP": (HOST, PORT, STREAM_INTERVAL, INCREMENTAL_STREAMING, MAX_QUEUED_REQUESTS),
    "Kernels": (
        DEVICE, BASE_GPU_ID, KERNEL_BACKEND, DETERMINISTIC, CPU_THREADS, DISABLE_GRAPHS,
        GRAPH_MAX_SIZE, GRAPH_SIZES,
    ),
    "Memory and scheduling": (
        MEM_FRACTION, MAX_TOTAL_TOKENS, MAX_TOTAL_PAGES, KV_CACHE_DTYPE, PAGE_SIZE,
        MAX_RUNNING_REQUESTS, CHUNKED_PREFILL_SIZE, MAX_PREFILL_TOKENS, DISABLE_RADIX_CACHE,
        DISABLE_OVERLAP,
    ),
    "Speculation": (
        SPECULATIVE_ALGORITHM, DRAFT_PATH, DRAFT_REVISION, DRAFT_QUANTIZATION, SPECULATIVE_STEPS,
        SPECULATIVE_TOKENS, SPECULATIVE_TOPK, NGRAM_SHORTEST, NGRAM_LONGEST, MULTI_LAYER,
        DISABLE_ADAPTIVE, SPECULATIVE_CONFIG,
    ),
    "Files and logs": (CONFIG, LOG_LEVEL, LOG_REQUESTS, DECODE_LOG_INTERVAL, CHECK_INVARIANTS),
}  # fmt: skip


def _only(name: str, reason: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if value.strip().lower().removesuffix(".0") != name:
            raise ValueError(f"only {name} is supported: {reason}")
        return name

    return read


_ONE_RANK = "the model runs on one rank"
_EXACT = "a draft must be the model's own token, so that no answer changes"

DRAFT_MOE_BACKEND = Flag(
    "--speculative-moe-runner-backend",
    text,
    "",
    "The draft's experts use the kernels of `--kernel-backend`.",
)

# Flags of other servers that change nothing here. Each one's help is logged when it is given.
EQUIVALENT: tuple[Flag[Any], ...] = (
    switch("--trust-remote-code", "Models are built in, and a checkpoint's code is never run."),
    switch(
        "--enable-cache-report --enable-prompt-tokens-details",
        "Cached tokens are always reported.",
    ),
    switch("--skip-server-warmup", "The server sends itself no warm-up request."),
    switch("--disable-prefill-cuda-graph", "Prefill steps are never recorded."),
    switch("--enable-chunked-prefill --enable-mixed-chunk", "Prefill chunks mix with decodes."),
    Flag("--attention-backend", text, "", "Attention uses the kernels of `--kernel-backend`."),
    Flag(
        "--moe-runner-backend --moe-backend",
        text,
        "",
        "Experts use the kernels of `--kernel-backend`.",
    ),
    DRAFT_MOE_BACKEND,
    Flag(
        "--speculative-draft-attention-backend --speculative-attention-mode",
        text,
        "",
        "Verifying and drafting use the kernels of `--kernel-backend`.",
    ),
    Flag(
        "--speculative-moe-a2a-backend",
        _only("none", "every expert is on the one rank"),
        "",
        "Only none, the default, is accepted.",
    ),
    *(
        Flag(
            f"--speculative-accept-threshold-{kind}",
            _only("1", _EXACT),
            "",
            "Only 1, the default, is accepted.",
        )
        for kind in ("single", "acc")
    ),
    Flag(
        "--schedule-policy --scheduling-policy",
        one_of("fcfs", "lpm"),
        "",
        "Requests start in order of arrival, and a common prefix is computed once.",
    ),
    *(
        Flag(names, _only("1", _ONE_RANK), "", "Only 1, the default, is accepted.")
        for names in (
            "--tp-size --tensor-parallel-size --tp -tp",
            "--dp-size --data-parallel-size --dp -dp",
            "--attn-dp-size",
            "--ep-size --ep",
            "--pp-size --pipeline-parallel-size --pp -pp",
            "--nnodes",
        )
    ),
)

# Flags of other servers that are refused, by the reason given.
REFUSED: Mapping[str, str] = {
    _ONE_RANK: """
        --enable-dp-attention --enable-expert-parallel --enable-dp-lm-head --load-balance-method
        --node-rank --dist-init-addr --master-addr --master-port""",
    "every expert is on the one rank": """
        --moe-a2a-backend --all2all-backend --enable-eplb
        --eplb-algorithm --eplb-config --ep-num-redundant-experts --init-expert-location
        --expert-placement-strategy --ep-dispatch-algorithm""",
    "drafts are chains and not trees": """
        --speculative-ngram-min-bfs-breadth --speculative-ngram-max-bfs-breadth""",
    "a head drafts from its own vocabulary, as those of outrider train-draft do": """
        --speculative-token-map""",
    "prefill and decode run in one instance": """
        --disaggregation-mode --disaggregation-transfer-backend --disaggregation-bootstrap-port
        --disaggregation-ib-device --kv-transfer-config""",
    "the server has no authentication; put it behind a proxy that does": """
        --api-key --admin-api-key""",
    "tool calls, reasoning and structured output are not parsed or enforced": """
        --tool-call-parser --enable-auto-tool-choice --reasoning-parser --grammar-backend
        --structured-outputs-config""",
    "the server exports no metrics or traces; see /server_info": """
        --enable-metrics --enable-trace --otlp-traces-endpoint --otlp-service-name --trace-modules
        --collect-detailed-traces""",
    "a stalled step is reported by /health, not restarted": "--watchdog-timeout",
    "choose the GPU with --base-gpu-id or CUDA_VISIBLE_DEVICES": "--device-ids",
    "a prompt that is too long is refused, never cut": "--allow-auto-truncate",
    "the tokenizer is always loaded; token ids are accepted as prompts": "--skip-tokenizer-init",
}


def accepted() -> list[Flag[Any]]:
    return [flag for section in (*SECTIONS.values(), EQUIVALENT) for flag in section]
