"""Deriving memory, pages and limits from the model, the machine and the flags."""

import math
from dataclasses import dataclass

from outrider.config import flags
from outrider.config.arguments import Arguments
from outrider.config.machine import Machine
from outrider.errors import UserError
from outrider.protocol.scores import SCORE_ROWS
from outrider.protocol.settings import Device, DType, ModelSpec, dtype_bytes

# A pool of this many tokens for each running request lets typical ones finish unpreempted.
TYPICAL_REQUEST_TOKENS = 256
# BLAS work spaces, loaded kernels and the graphs themselves.
LIBRARY_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class Sizes:
    context_length: int
    page_size: int
    mem_fraction_static: float
    max_total_tokens: int
    max_running_requests: int
    chunked_prefill_size: int


def derive_sizes(
    args: Arguments, model: ModelSpec, machine: Machine, dtype: DType, kv_dtype: DType
) -> Sizes:
    on_cpu = machine.device == "cpu"
    context = args.get(flags.CONTEXT_LENGTH, model.max_positions)
    if context > model.max_positions:
        raise UserError(
            f"--context-length {context} is more than the model's {model.max_positions} positions"
        )
    page_size = args.get(flags.PAGE_SIZE, 16)
    weight_bytes = model.matrix_parameters * dtype_bytes(dtype)
    token_bytes = model.kv_values_per_token * dtype_bytes(kv_dtype)
    chunk = _chunk_tokens(args, context, 512 if on_cpu else 8192)
    most_running = args.get(flags.MAX_RUNNING_REQUESTS, 64 if on_cpu else 512)
    if on_cpu:  # The host is shared, so KV gets half of what the weights leave.
        usual = min(0.95, (1 + weight_bytes / machine.memory_bytes) / 2)
    else:
        working = working_bytes(model, dtype, chunk, most_running, context, page_size)
        usual = min(0.9, max(0, 1 - working / machine.memory_bytes))
    fraction = args.get(flags.MEM_FRACTION, math.floor(1000 * usual) / 1000)
    kv_bytes = int(fraction * machine.memory_bytes) - weight_bytes
    fitting_pages = min(kv_bytes // token_bytes, 2**31 - 1) // page_size - 1  # Page 0 is reserved.
    if fitting_pages < 1:
        raise UserError(
            f"the model does not fit: its {dtype} weights take {_gib(weight_bytes)}, and "
            f"--mem-fraction-static {fraction} of the {_gib(machine.memory_bytes)} available "
            f"({machine.device}) leaves no room for KV; raise it, lower --chunked-prefill-size "
            "and --max-running-requests, or use a smaller model or --dtype"
        )
    ceiling = args.get(flags.MAX_TOTAL_TOKENS, fitting_pages * page_size)
    if ceiling < page_size:
        raise UserError(f"--max-total-tokens {ceiling} is less than --page-size {page_size}")
    pages = min(fitting_pages, ceiling // page_size, args.get(flags.MAX_TOTAL_PAGES, fitting_pages))
    tokens = pages * page_size
    affordable = max(16, tokens // min(context, TYPICAL_REQUEST_TOKENS))
    running = args.get(flags.MAX_RUNNING_REQUESTS, min(affordable, pages, most_running))
    return Sizes(context, page_size, fraction, tokens, running, chunk)


def working_bytes(
    model: ModelSpec, dtype: DType, chunk: int, running: int, context: int, page_size: int
) -> int:
    """An estimate of what a GPU holds beside weights and KV. Start-up tries the largest step."""
    attention = (3 * model.heads + 2 * model.kv_heads) * model.head_dim
    per_token = (4 * model.hidden_size + 3 * model.intermediate_size + attention) * dtype_bytes(
        dtype
    )
    per_sample = model.vocab_size * (dtype_bytes(dtype) + 4)  # Logits, and tallies for penalties.
    mixed_step = (chunk + running) * per_token + max(running, SCORE_ROWS) * per_sample
    graphs = running * (per_token + per_sample)
    tables = 4 * ((running + 1) * (context + context // page_size) + context * model.head_dim)
    return 2 * (mixed_step + graphs) + tables + LIBRARY_BYTES  # Doubled for fragmentation.


def _chunk_tokens(args: Arguments, context: int, usual: int) -> int:
    chunk = args.get(flags.CHUNKED_PREFILL_SIZE, usual)
    if chunk == 0:
        raise UserError("--chunked-prefill-size 0: expected a positive number, or -1")
    chunk = context if chunk < 0 else chunk
    return min(chunk, args.get(flags.MAX_PREFILL_TOKENS, chunk))


def recorded_sizes(args: Arguments, device: Device, max_running: int) -> tuple[int, ...]:
    """A padding row costs a CPU as much as a real one, so its sizes lie closer together."""
    listed = args.get(flags.GRAPH_SIZES, ())
    largest = min(max_running, args.get(flags.GRAPH_MAX_SIZE, max(listed, default=256)))
    if listed:
        return tuple(sorted({min(size, largest) for size in listed}))
    small = [*range(1, 17), 20, 24, 28] if device == "cpu" else [1, 2, 4, 8, 16, 24]
    spaced = [*small, *range(32, min(largest, 256), 8), *range(256, largest, 32)]
    return (*(size for size in spaced if size < largest), largest)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
