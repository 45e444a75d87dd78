"""The flags of `outrider serve`. Parsing, `--help` and docs/flags.md all come from here."""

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
TOOL_CALL_PARSER = Flag(
    "--tool-call-parser",
    one_of(
        *("auto", "none", "hermes", "llama", "mimo", "glm", "deepseek_v3", "deepseek_v32"),
        "granite",
        **dict.fromkeys(("qwen", "qwen25"), "hermes"),
        **dict.fromkeys(("llama3", "llama3_json"), "llama"),
        **dict.fromkeys(("qwen3_coder", "qwen3_xml"), "mimo"),
        **dict.fromkeys(("glm45", "glm47"), "glm"),
        **dict.fromkeys(("deepseekv3", "deepseekv31", "deepseek_v31"), "deepseek_v3"),
        deepseekv32="deepseek_v32",
    ),
    "the checkpoint's",
    "`hermes` (also `qwen`), `llama`, `mimo`, `glm`, `deepseek_v3`, `deepseek_v32`, `granite` or "
    "`none`.",
)
REASONING_PARSER = Flag(
    "--reasoning-parser",
    one_of(
        *("auto", "none", "think", "always_think"),
        **dict.fromkeys(("qwen3", "mimo", "glm45", "glm47", "deepseek-v3", "deepseek_v3"), "think"),
        **dict.fromkeys(("deepseek-r1", "deepseek_r1", "qwen3-thinking"), "always_think"),
    ),
    "the checkpoint's",
    "`think` (also `qwen3`, `mimo`, `glm45`, `deepseek-v3`), `always_think` (`deepseek-r1`) or "
    "`none`.",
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
UDS = Flag("--uds", text, "none", "A Unix socket to listen on instead.")
CERTIFICATE = Flag("--ssl-certfile", text, "none", "Serve HTTPS with this PEM certificate chain.")
PRIVATE_KEY = Flag("--ssl-keyfile", text, "in the certificate's file", "Its private key.")
KEY_PASSWORD = Flag("--ssl-keyfile-password", values.phrase, "none", "That key's password.")
CLIENT_AUTHORITIES = Flag(
    "--ssl-ca-certs", text, "none", "Clients must have a certificate that one of these has signed."
)
ALLOWED_ORIGINS = Flag(
    "--allowed-origins",
    values.origins,
    "`*`",
    "Web origins whose pages may call the model: a JSON list, or commas between. `[]` is none.",
    "several",
)
ALLOWED_HOSTS = Flag(
    "--allowed-hosts",
    values.host_names,
    "none",
    "More names that a request's `Host` may have, such as a proxy's; `*` is any. Without it, only "
    "a loopback listener checks `Host`.",
    "several",
)
LOW_PRIORITY_FIRST = switch(
    "--schedule-low-priority-values-first", "The lowest `priority` goes first, as in vLLM."
)
STREAM_INTERVAL = Flag("--stream-interval", integer(1), "1", "Tokens to gather for each event.")
INCREMENTAL_STREAMING = switch(
    "--incremental-streaming-output", "`/generate` events carry only what is new."
)
MAX_QUEUED_REQUESTS = Flag(
    "--max-queued-requests --max-num-queued-reqs",
    integer(0, 32768),
    "4096",
    "Requests that may wait beyond the running limit, in each tokenizer; more get 429 or 503.",
)
API_KEY = Flag(
    "--api-key",
    values.secret,
    "none",
    "A bearer token or `x-api-key` for all but health and metrics.",
)
ADMIN_API_KEY = Flag(
    "--admin-api-key",
    values.secret,
    "`--api-key`",
    "The only key for the routes that pause, abort all, flush, dump or profile.",
)

TOKENIZERS = Flag(
    "--tokenizer-worker-num --api-server-count",
    integer(1, 256),
    "1",
    "Tokenizer processes, which share the HTTP port.",
)
DETOKENIZERS = Flag("--detokenizer-worker-num", integer(1, 256), "1", "Detokenizer processes.")
DETOKENIZER_PORT = Flag(
    "--detokenizer-port",
    integer(0, 65535),
    "a free one",
    "Where `outrider detokenizer` listens for tokenizers.",
)
HEALTH_PORT = Flag(
    "--health-port",
    integer(1, 65535),
    "none",
    "A port on `--host` whose `/health` covers just the processes that this command starts.",
)
WATCHDOG_TIMEOUT = Flag(
    "--watchdog-timeout",
    values.positive,
    "`VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS`, or 300",
    "Seconds on one step, or without progress in starting, after which a service is restarted.",
)
RECOVERY_TIMEOUT = Flag(
    "--recovery-timeout", values.positive, "1800", "Seconds that requests wait for a restart."
)
MAX_RESTARTS = Flag(
    "--max-restarts", integer(0), "5", "Quick restarts of one service in a row; then it exits."
)
SHUTDOWN_TIMEOUT = Flag(
    "--shutdown-timeout",
    integer(0),
    "25",
    "Seconds that requests get to finish after SIGTERM or SIGHUP.",
)
DUMP_FOLDER = Flag(
    "--crash-dump-folder", text, "`~/.cache/outrider/crash-dumps`", "For the flight recorder."
)
DUMP_PROMPTS = switch("--crash-dump-prompts", "Its files hold users' tokens and text too.")
HEALTH_TIMEOUT = Flag(
    "--health-check-timeout",
    integer(3, 86400),
    "`SGLANG_HEALTH_CHECK_TIMEOUT`, or 20",
    "Seconds of silence, or on one step, after which a process is unhealthy.",
)

DEVICE = Flag(
    "--device",
    one_of("auto", "cpu", "cuda"),
    "detected",
    "`cpu`, or `cuda` for NVIDIA and AMD GPUs. Without `cpu`, a GPU that torch cannot open is an "
    "error, unless an empty `CUDA_VISIBLE_DEVICES` hides it.",
)
BASE_GPU_ID = Flag(
    "--base-gpu-id", integer(0, 1023), "0", "A host's ranks use the visible GPUs from this one on."
)
KERNEL_BACKEND = Flag(
    "--kernel-backend",
    one_of("auto", "native", "triton", "torch"),
    "the device's fastest",
    "`native` (C++, for CPUs), `triton` (for GPUs) or `torch` (the reference).",
)
DETERMINISTIC = switch(
    "--enable-deterministic-inference",
    "Batch-invariant, slower `triton` kernels; also `VLLM_BATCH_INVARIANT=1`. The `native` kernels "
    "always are.",
)
CPU_THREADS = Flag(
    "--cpu-threads",
    integer(1, 1024),
    "the allowed cores, shared among ranks",
    "A rank's threads for CPU kernels.",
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
    "CPU: the weights, and half of what they and the processes leave; GPU: what steps and graphs "
    "leave, up to 0.9",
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

MOST_RANKS = 1024
TP_SIZE = Flag(
    "--tp-size --tensor-parallel-size --tp -tp",
    integer(1, MOST_RANKS),
    "1",
    "Ranks that share one copy of the model.",
)
DP_SIZE = Flag(
    "--dp-size --data-parallel-size --dp -dp",
    integer(1, MOST_RANKS),
    "1",
    "Replicas, each of `--tp-size` ranks; but see `--enable-expert-parallel`.",
)
DP_ATTENTION = switch("--enable-dp-attention", "`--dp-size` counts attention groups instead.")
ATTN_DP_SIZE = Flag(
    "--attn-dp-size",
    integer(1, MOST_RANKS),
    "1",
    "Attention groups in a replica. They divide its `--max-running-requests` and "
    "`--chunked-prefill-size`.",
)
DISABLE_SHARED_MEMORY = switch(
    "--disable-custom-all-reduce", "Ranks on one CPU host use gloo, and not shared memory."
)
NNODES = Flag("--nnodes", integer(1, MOST_RANKS), "1", "Hosts, which get equal shares of ranks.")
NODE_RANK = Flag("--node-rank", integer(0, MOST_RANKS), "0", "This host's number. 0 serves HTTP.")
DIST_INIT_ADDR = Flag(
    "--dist-init-addr --nccl-init-addr --scheduler-address",
    values.address,
    "none; for one service, 127.0.0.1:30100",
    "`HOST:PORT` of the scheduler, which node 0 runs.",
)
MASTER_ADDR = Flag("--master-addr", text, "none", "That host alone.")
MASTER_PORT = Flag("--master-port", integer(1, 65535), "29501", "That port alone.")
CLUSTER_KEY = Flag(
    "--cluster-key",
    str.strip,
    "none",
    "A secret of 16 characters or more, the same on every host. Needed off loopback.",
)
CLUSTER_KEY_FILE = Flag(
    "--cluster-key-file", text, "none", "A file with that key. If it is missing, one is made."
)
DIST_TIMEOUT = Flag(
    "--dist-timeout", values.positive, "600", "Seconds to wait for every rank to arrive."
)

EP_SIZE = Flag(
    "--ep-size --expert-parallel-size --ep",
    integer(1, MOST_RANKS),
    "1; `--tp-size` with an all-to-all dispatcher",
    "Sets of whole experts in a replica.",
)
EXPERT_PARALLEL = switch(
    "--enable-expert-parallel",
    "Spreads whole experts over all ranks. As in vLLM, `--dp-size` then counts attention groups of "
    "`--tp-size` ranks each.",
)
DISPATCHER = Flag(
    "--moe-a2a-backend --all2all-backend",
    values.name,
    "none",
    "`none`, `all_to_all`, or a plug-in's name. A vendor's falls back to `all_to_all`.",
)
MOE_RUNNER = Flag(
    "--moe-runner-backend --moe-backend",
    values.name,
    "as `--kernel-backend`",
    "`torch` runs experts with the reference. A vendor's name means the default.",
)
DRAFT_DISPATCHER = Flag(
    "--speculative-moe-a2a-backend", values.name, "the target's", "The draft's dispatcher."
)
DRAFT_MOE_RUNNER = Flag(
    "--speculative-moe-runner-backend", values.name, "the target's", "The draft's expert kernels."
)
REDUNDANT_EXPERTS = Flag(
    "--ep-num-redundant-experts", integer(0, 4096), "0", "Slots in a layer for copies of experts."
)
EXPERT_LOCATION = Flag(
    "--init-expert-location --expert-placement-strategy",
    text,
    "trivial",
    "`trivial`, `round_robin`, or a `.json` or `.pt` file or JSON text with a map or with loads.",
)
EXPERT_DISPATCH = Flag(
    "--ep-dispatch-algorithm",
    one_of("dynamic", "static"),
    "dynamic",
    "`dynamic` spreads tokens over an expert's copies; `static` gives each rank a near one.",
)
EPLB = switch("--enable-eplb", "Move experts while serving, to even out their load.")
EPLB_ALGORITHM = Flag(
    "--eplb-algorithm",
    one_of(
        *("auto", "deepseek", "deepseek_hierarchical"),
        default="auto",
        deepseek_vec="deepseek",
        deepseek_vec_hierarchical="deepseek_hierarchical",
    ),
    "hierarchical where it can be",
    "`deepseek`, or `deepseek_hierarchical` to keep each router group on one host.",
)
EPLB_STEPS = Flag(
    "--eplb-rebalance-num-iterations", integer(1), "1000", "Steps between two rebalancings."
)
EPLB_CONFIG = Flag(
    "--eplb-config",
    values.json_object,
    "none",
    "vLLM's JSON object: `num_redundant_experts`, `policy`, `step_interval`.",
)
RECORD_EXPERTS = Flag(
    "--expert-distribution-recorder-mode",
    one_of("stat", stat_approx="stat"),
    "on with `--ep-size`",
    "`stat` counts each expert's load for `/expert_load`.",
)

DISAGGREGATION_MODE = Flag(
    "--disaggregation-mode",
    one_of("null", "prefill", "decode", none="null", unified="null"),
    "null",
    "`prefill` computes prompts for other instances; `decode` has its own computed by them.",
)
PREFILL_URL = Flag(
    "--prefill-url",
    values.urls,
    "none",
    "A prefill instance, as `http://HOST:PORT`. Repeat it, or list several with commas.",
    "several",
)
TRANSFER_BACKEND = Flag(
    "--disaggregation-transfer-backend",
    one_of("zmq", "mooncake", "nixl", "mori", "ascend"),
    "zmq",
    "`zmq`, or `mooncake` for RDMA. The built-in one stands in for `nixl`, `mori` and `ascend`.",
)
IB_DEVICES = Flag(
    "--disaggregation-ib-device", text, "all", "Mooncake's RDMA devices, with commas between."
)
TRANSFER_PORT = Flag(
    "--disaggregation-bootstrap-port",
    integer(1, 65535 - MOST_RANKS),
    "free ones",
    "A decode host's ranks take KV on this port and those after it.",
)
TRANSFER_TIMEOUT = Flag(
    "--disaggregation-timeout",
    values.positive,
    "`SGLANG_DISAGGREGATION_WAITING_TIMEOUT`, or 300",
    "Seconds that a request waits for its KV before the decode instance computes it.",
)

MOST_DRAFTS = 31
SPECULATIVE_ALGORITHM = Flag(
    "--speculative-algorithm",
    values.refusing(
        values.choice({n: n.upper() for n in ("eagle", "eagle3", "nextn", "ngram", "none")}),
        dflash="DFlash",
        dspark="DSpark",
        medusa="Medusa",
        mlp_speculator="an MLP speculator",
        **dict.fromkeys(("standalone", "draft_model"), "a whole model as the draft"),
    ),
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

METRICS_PREFIX = Flag(
    "--metrics-prefix",
    values.metric_prefix,
    "`outrider_`",
    "Starts each metric's name; `sglang:` suits dashboards and autoscalers made for SGLang.",
)
ENABLE_TRACE = switch("--enable-trace", "Export traces, to `localhost:4317` unless told where.")
OTLP_ENDPOINT = Flag(
    "--otlp-traces-endpoint",
    str.strip,
    "the `OTEL_*` variables",
    "Export traces to this OTLP collector.",
)
OTLP_SERVICE_NAME = Flag(
    "--otlp-service-name",
    text,
    "`OTEL_SERVICE_NAME`, or outrider",
    "Each service's `service.name` is this, a dash and its role.",
)
TRACE_SAMPLE_RATIO = Flag(
    "--trace-sample-ratio",
    values.share,
    "`OTEL_TRACES_SAMPLER`, or 1",
    "The share of requests to export, among those with no `traceparent`.",
)
TRACE_PROMPTS = switch(
    "--trace-prompts", "Put each prompt's text in its trace and on `/dashboard`."
)
PROFILE_DIR = Flag(
    "--profile-dir",
    text,
    "`SGLANG_TORCH_PROFILER_DIR`, or the temporary folder",
    "Where `/start_profile` may write, on each worker's host.",
)

# No message may show their values.
# A URL may hold a password.
SECRETS = API_KEY, ADMIN_API_KEY, CLUSTER_KEY, KEY_PASSWORD, PREFILL_URL

SECTIONS: Mapping[str, tuple[Flag[Any], ...]] = {
    "Model": (
        MODEL_PATH, TOKENIZER_PATH, REVISION, SERVED_MODEL_NAME, LOAD_FORMAT, DTYPE, QUANTIZATION,
        CONTEXT_LENGTH, MODEL_OVERRIDES, EXTERNAL_MODEL_PACKAGE, CHAT_TEMPLATE, TOOL_CALL_PARSER,
        REASONING_PARSER, SAMPLING_DEFAULTS, RANDOM_SEED,
    ),
    "HTTP": (
        HOST, PORT, UDS, STREAM_INTERVAL, INCREMENTAL_STREAMING, MAX_QUEUED_REQUESTS,
        LOW_PRIORITY_FIRST, API_KEY, ADMIN_API_KEY, ALLOWED_ORIGINS, ALLOWED_HOSTS, CERTIFICATE,
        PRIVATE_KEY, KEY_PASSWORD,
        CLIENT_AUTHORITIES,
    ),
    "Services": (TOKENIZERS, DETOKENIZERS, DETOKENIZER_PORT, HEALTH_PORT, HEALTH_TIMEOUT),
    "Faults": (
        WATCHDOG_TIMEOUT, RECOVERY_TIMEOUT, MAX_RESTARTS, SHUTDOWN_TIMEOUT, DUMP_FOLDER,
        DUMP_PROMPTS,
    ),
    "Kernels": (
        DEVICE, BASE_GPU_ID, KERNEL_BACKEND, DETERMINISTIC, CPU_THREADS, DISABLE_GRAPHS,
        GRAPH_MAX_SIZE, GRAPH_SIZES,
    ),
    "Memory and scheduling": (
        MEM_FRACTION, MAX_TOTAL_TOKENS, MAX_TOTAL_PAGES, KV_CACHE_DTYPE, PAGE_SIZE,
        MAX_RUNNING_REQUESTS, CHUNKED_PREFILL_SIZE, MAX_PREFILL_TOKENS, DISABLE_RADIX_CACHE,
        DISABLE_OVERLAP,
    ),
    "Ranks and hosts": (
        TP_SIZE, DP_SIZE, DP_ATTENTION, ATTN_DP_SIZE, DISABLE_SHARED_MEMORY, NNODES, NODE_RANK,
        DIST_INIT_ADDR, MASTER_ADDR, MASTER_PORT, CLUSTER_KEY, CLUSTER_KEY_FILE, DIST_TIMEOUT,
    ),
    "Experts": (
        EP_SIZE, EXPERT_PARALLEL, DISPATCHER, MOE_RUNNER, DRAFT_DISPATCHER, DRAFT_MOE_RUNNER,
        REDUNDANT_EXPERTS, EXPERT_LOCATION, EXPERT_DISPATCH, EPLB, EPLB_ALGORITHM, EPLB_STEPS,
        EPLB_CONFIG, RECORD_EXPERTS,
    ),
    "Prefill and decode instances": (
        DISAGGREGATION_MODE, PREFILL_URL, TRANSFER_BACKEND, IB_DEVICES, TRANSFER_PORT,
        TRANSFER_TIMEOUT,
    ),
    "Speculation": (
        SPECULATIVE_ALGORITHM, DRAFT_PATH, DRAFT_REVISION, DRAFT_QUANTIZATION, SPECULATIVE_STEPS,
        SPECULATIVE_TOKENS, SPECULATIVE_TOPK, NGRAM_SHORTEST, NGRAM_LONGEST, MULTI_LAYER,
        DISABLE_ADAPTIVE, SPECULATIVE_CONFIG,
    ),
    "Files and logs": (CONFIG, LOG_LEVEL, LOG_REQUESTS, DECODE_LOG_INTERVAL, CHECK_INVARIANTS),
    "Metrics, traces and profiles": (
        METRICS_PREFIX, ENABLE_TRACE, OTLP_ENDPOINT, OTLP_SERVICE_NAME, TRACE_SAMPLE_RATIO,
        TRACE_PROMPTS, PROFILE_DIR,
    ),
}  # fmt: skip
