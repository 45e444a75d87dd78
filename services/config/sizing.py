"""Deriving memory, pages and limits from the model, the machine and the flags."""

from dataclasses import dataclass

from outrider.config import flags
from outrider.config.arguments import Arguments
from outrider.config.machine import Machine
from outrider.errors import UserError
from outrider.protocol.settings import Device, DType, ModelSpec, dtype_bytes

# A pool of this many tokens for each running request lets typical ones finish unpreempted.
TYPICAL_REQUEST_TOKENS = 256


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
    shared_host = min(0.95, (1 + weight_bytes / machine.memory_bytes) / 2)
    fraction = args.get(flags.MEM_FRACTION, round(shared_host, 3) if on_cpu else 0.85)
    kv_bytes = int(fraction * machine.memory_bytes) - weight_bytes
    fitting_pages = min(kv_bytes // token_bytes, 2**31 - 1) // page_size - 1  # Page 0 is reserved.
    if fitting_pages < 1:
        raise UserError(
            f"the model does not fit: its {dtype} weights take {_gib(weight_bytes)}, and "
            f"--mem-fraction-static {fraction} of the {_gib(machine.memory_bytes)} available "
            f"({machine.device}) leaves no room for KV; raise it, or use a smaller model or --dtype"
        )
    ceiling = args.get(flags.MAX_TOTAL_TOKENS, fitting_pages * page_size)
    if ceiling < page_size:
        raise UserError(f"--max-total-tokens {ceiling} is less than --page-size {page_size}")
    pages = min(fitting_pages, ceiling // page_size, args.get(flags.MAX_TOTAL_PAGES, fitting_pages))
    tokens = pages * page_size
    affordable = max(16, tokens // min(context, TYPICAL_REQUEST_TOKENS))
    running = args.get(flags.MAX_RUNNING_REQUESTS, min(affordable, pages, 64 if on_cpu else 512))
    chunk = args.get(flags.CHUNKED_PREFILL_SIZE, 512 if on_cpu else 8192)
    if chunk == 0:
        raise UserError("--chunked-prefill-size 0: expected a positive number, or -1")
    chunk = context if chunk < 0 else chunk
    chunk = min(chunk, args.get(flags.MAX_PREFILL_TOKENS, chunk))
    return Sizes(context, page_size, fraction, tokens, running, chunk)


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
