"""Other servers' flags and variables that are mapped, change nothing here, or are refused."""

from collections.abc import Callable, Mapping
from typing import Any

from outrider.config.flag import Flag, optional, switch
from outrider.config.flags import DETERMINISTIC, SECTIONS
from outrider.config.values import integer, one_of, text


def _only(name: str, reason: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if value.strip().lower().removesuffix(".0") != name:
            raise ValueError(f"only {name} is supported: {reason}")
        return name

    return read


_EXACT = "a draft must be the model's own token, so that no answer changes"

SCHEDULE_POLICY = optional(
    "--schedule-policy --scheduling-policy",
    one_of("fcfs", "lpm", "priority"),
    "",
    "Requests start by priority, share and arrival, and a common prefix is computed once. "
    "`priority` turns on `--schedule-low-priority-values-first`.",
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
    optional(
        "--attention-backend --prefill-attention-backend --decode-attention-backend",
        text,
        "",
        "The built-in kernels of `--kernel-backend` stand in for `fa3`, `flashinfer`, `aiter` "
        "and the rest.",
    ),
    optional(
        "--speculative-draft-attention-backend --speculative-attention-mode",
        text,
        "",
        "Verifying and drafting use the kernels of `--kernel-backend`.",
    ),
    *(
        optional(
            f"--speculative-accept-threshold-{kind}",
            _only("1", _EXACT),
            "",
            "Only 1, the default, is accepted.",
        )
        for kind in ("single", "acc")
    ),
    SCHEDULE_POLICY,
    switch("--enable-priority-scheduling", "A request's `priority` always counts."),
    switch("--enable-auto-tool-choice", "Calls are parsed whenever a request has tools."),
    optional("--grammar-backend", text, "", "Structured output always uses llguidance."),
    optional(
        "--pp-size --pipeline-parallel-size --pp -pp",
        _only("1", "there are no pipeline stages; --tp-size can span hosts"),
        "",
        "Only 1, the default, is accepted.",
    ),
    optional(
        "--load-balance-method", text, "", "Requests go to a group by cached prefix and load."
    ),
    switch("--enable-dp-lm-head", "Each attention group always has its own output head."),
    optional(
        "--moe-dense-tp-size", integer(1), "", "Dense MLPs are split within an attention group."
    ),
    optional(
        "--deepep-mode", text, "", "A dispatcher is told of each step whether it is recorded."
    ),
    switch("--enable-metrics", "`/metrics` is always on; `--metrics-prefix sglang:` renames them."),
    optional(
        "--trace-modules --collect-detailed-traces", text, "", "A trace always has every stage."
    ),
)

# Variables of other servers that are one more name for a flag's own.
FLAG_VARIABLES: Mapping[str, Flag[Any]] = {"VLLM_BATCH_INVARIANT": DETERMINISTIC}

# Variables of other servers that change nothing here, with what is logged when one is set.
EQUIVALENT_VARIABLES: Mapping[str, str] = {
    "SGLANG_ENABLE_SPEC_V2": "Speculation overlaps with scheduling as any other step does.",
    "SGLANG_USE_AITER": "The built-in kernels of `--kernel-backend` stand in for AITER's.",
    "VLLM_ROCM_USE_AITER": "The built-in kernels of `--kernel-backend` stand in for AITER's.",
}

# Those with which other servers are told their host's address, and what is logged for one.
ADDRESS_VARIABLES = "SGLANG_HOST_IP", "HOST_IP", "VLLM_HOST_IP"
OWN_ADDRESS = (
    "Peers are given the address that leads to them. To choose a network, name node 0 and the "
    "prefill instances by their addresses on it."
)

# Flags of other servers that are refused, by the reason given.
REFUSED: Mapping[str, str] = {
    "drafts are chains and not trees": """
        --speculative-ngram-min-bfs-breadth --speculative-ngram-max-bfs-breadth""",
    "a head drafts from its own vocabulary, as those of outrider train-draft do": """
        --speculative-token-map""",
    "use --disaggregation-mode and --prefill-url, which need no router": "--kv-transfer-config",
    "llguidance is always used, and --reasoning-parser names the reasoning's markup": """
        --structured-outputs-config""",
    "choose the GPU with --base-gpu-id or CUDA_VISIBLE_DEVICES": "--device-ids",
    "a prompt that is too long is refused, never cut": "--allow-auto-truncate",
    "the tokenizer is always loaded; token ids are accepted as prompts": "--skip-tokenizer-init",
    "there are no LoRA adapters; merge one into the checkpoint": """
        --enable-lora --lora-paths --lora-modules --max-lora-rank --max-loras
        --max-loras-per-batch""",
    "this server only generates text from text": """
        --is-embedding --enable-multimodal --limit-mm-per-prompt""",
    "ranks are not pinned to NUMA nodes": "--numa-node",
}


def accepted() -> list[Flag[Any]]:
    return [flag for section in (*SECTIONS.values(), EQUIVALENT) for flag in section]
