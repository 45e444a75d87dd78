"""The command line of `outrider selftest`, and its report."""

import platform
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import torch

from outrider import __version__, logs
from outrider.config import flags
from outrider.config.arguments import parse
from outrider.config.resolve import inspect_machine, kernel_backend
from outrider.errors import UserError
from outrider.selftest.checkpoints import REAL, TINY
from outrider.selftest.collectives import check_collectives
from outrider.selftest.families import FamilyReport, check_families, check_layouts
from outrider.selftest.inputs import PAGE_SIZE, Scale
from outrider.selftest.kernels import Crash, KernelReport, check_kernels
from outrider.selftest.timing import clock_for, measure_peaks
from outrider.worker.kernels.select import KernelChoice, device_for, open_kernels

FLAGS = (
    flags.DEVICE, flags.BASE_GPU_ID, flags.KERNEL_BACKEND, flags.DETERMINISTIC, flags.DTYPE,
    flags.CPU_THREADS, flags.TP_SIZE,
)  # fmt: skip
USAGE = """\
usage: outrider selftest [--json] [FLAG ...]

Checks each kernel against the reference, times it, and serves a tiny model of each family with
graphs on and off. It needs no network, and exits with 1 on any mismatch. --json prints one object.
With --tp-size it checks and times the collectives instead, and serves tiny models on those ranks.
These flags of outrider serve choose what is tested; --dtype is bfloat16 unless given:

""" + "\n".join(f"  {flag.name}" for flag in FLAGS)
_COLUMNS = "{:<24}{:<28}{:>9}{:>11}{:>11}  {:<19}{}"


def selftest(words: Sequence[str]) -> None:
    if "--help" in words or "-h" in words:
        print(USAGE)
        return
    started, as_json = time.monotonic(), "--json" in words
    words = [word for word in words if word != "--json"]
    logs.configure("warning", "selftest")
    choice, ranks = _choose(words)

    def show(line: str) -> None:
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

    report = _check_device(choice, show) if ranks == 1 else _check_ranks(choice, ranks, show)
    if choice.device.type == "cuda":
        with suppress(RuntimeError):  # After a kernel's fault, which is in the report.
            torch.cuda.empty_cache()  # The servers need the memory.
    exact = choice.deterministic or choice.backend == "native"
    report["families"] = []
    interpreted = choice.backend == "triton" and choice.device.type == "cpu"
    rules = words, report["dtype"], exact, 30 if interpreted else 300
    served = check_families(*rules, choice.threads) if ranks == 1 else check_layouts(*rules, ranks)
    for family in served:
        report["families"].append(family)
        show(_family_line(family))
    parts = (report.get(name, []) for name in ("kernels", "collectives", "families"))
    failed = [entry.name for part in parts for entry in part if not entry.ok]
    seconds = round(time.monotonic() - started, 1)
    show(f"{'FAILED' if failed else 'Passed'} in {seconds} s")
    if as_json:
        print(msgspec.json.encode({"ok": not failed, "seconds": seconds, **report}).decode())
    if failed:
        raise UserError(f"the selftest failed: {', '.join(dict.fromkeys(failed))}")


def _choose(words: Sequence[str]) -> tuple[KernelChoice, int]:
    """The first rank's kernels, and the number of ranks."""
    args = parse(words)
    if others := args.given.keys() - {flag.name for flag in FLAGS}:
        raise UserError(f"selftest does not take {min(others)}; see outrider selftest --help")
    machine, dtype = inspect_machine(args), args.get(flags.DTYPE, "auto")
    if flags.BASE_GPU_ID in args and machine.device == "cpu":
        raise UserError("--base-gpu-id needs a GPU")
    ranks = args.get(flags.TP_SIZE, 1)
    choice = KernelChoice(
        kernel_backend(args, machine),
        device_for(machine.device, args.get(flags.BASE_GPU_ID, 0)),
        torch.bfloat16 if dtype == "auto" else getattr(torch, dtype),
        args.get(flags.CPU_THREADS, machine.share(ranks).cores),
        args.get(flags.DETERMINISTIC, False),
        PAGE_SIZE,
    )
    return choice, ranks


def _check_ranks(choice: KernelChoice, ranks: int, show: Callable[[str], None]) -> dict[str, Any]:
    collectives = check_collectives(choice, ranks)
    show(_COLUMNS.format("collective", "transport", "error", "time us", "bytes", "", ""))
    for entry in collectives:
        numbers = f"{entry.error:.1e}", f"{entry.time_us:.1f}", f"{entry.bytes:,}"
        verdict = "ok" if entry.ok else "MISMATCH"
        show(_COLUMNS.format(entry.name, entry.transport, *numbers, verdict, "").rstrip())
    show("")
    return {
        "kernel_backend": choice.backend,
        "dtype": str(choice.dtype).removeprefix("torch."),
        "versions": _versions(),
        "tp_size": ranks,
        "collectives": collectives,
    }


def _check_device(choice: KernelChoice, show: Callable[[str], None]) -> dict[str, Any]:
    torch.set_grad_enabled(False)
    torch.set_num_threads(choice.threads)
    kernels, clock = open_kernels(choice), clock_for(choice.device)
    peaks, versions = measure_peaks(clock, choice.device, choice.dtype), _versions()
    report: dict[str, Any] = {
        "kernel_backend": choice.backend,
        "kernel_variant": kernels.variant,
        "dtype": str(choice.dtype).removeprefix("torch."),
        "versions": versions,
        "bandwidth_gb_s": round(peaks.bytes_per_s / 1e9, 1),
        "gflops": round(peaks.flops_per_s / 1e9),
        "kernels": [],
    }
    show(", ".join(f"{name} {version}" for name, version in versions.items()))
    show(
        "{kernel_backend} kernels on {kernel_variant}, in {dtype}. "
        "Measured with torch: {bandwidth_gb_s} GB/s, {gflops} GFLOP/s.\n".format(**report)
    )
    show(_COLUMNS.format("kernel", "case", "error", "time us", "torch us", "share of peak", ""))
    for entry in check_kernels(kernels, choice.dtype, scale_for(choice), clock, peaks):
        report["kernels"].append(entry)
        show(_kernel_line(entry))
    show("")
    return report


def scale_for(choice: KernelChoice) -> Scale:
    if choice.device.type != "cpu":
        # Where there is room, the pages lie past 2^31 elements, as they do in a server's pool.
        far = 2**31 // (8 * 128 * PAGE_SIZE) * (torch.cuda.mem_get_info()[0] > 40 << 30)
        eighth = REAL["DeepSeek-V3.2"] | {"num_attention_heads": 16, "n_routed_experts": 32}
        counts = {"rows": 64, "context": 4096, "tokens": 2048, "runs": 10, "skipped_pages": far}
        return Scale.of(REAL["Qwen3-8B"], eighth, **counts)
    if choice.backend == "triton":  # The interpreter.
        return Scale.of(TINY["qwen3"], TINY["deepseek_v32"], rows=2, context=24, tokens=20, runs=1)
    small = {"num_attention_heads": 16, "n_routed_experts": 16, "moe_intermediate_size": 256}
    sparse = REAL["DeepSeek-V3.2"] | small | {"index_topk": 128}
    return Scale.of(REAL["SmolLM2-135M"], sparse, rows=16, context=512, tokens=256, runs=5)


def _versions() -> dict[str, str]:
    versions = {"outrider": __version__, "python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    if triton := sys.modules.get("triton"):
        versions["triton"] = triton.__version__
    return versions


def _kernel_line(entry: KernelReport | Crash) -> str:
    if isinstance(entry, Crash):
        return f"{entry.name:<24}{entry.case:<28}FAILED: {' '.join(entry.problem.split())[:200]}"
    numbers = f"{entry.error:.1e}", f"{entry.time_us:.1f}", f"{entry.torch_us:.1f}"
    share, verdict = f"{entry.share:>4.0%} of {entry.bound}", "ok" if entry.ok else "MISMATCH"
    return _COLUMNS.format(entry.name, entry.case, *numbers, share, verdict)


def _family_line(family: FamilyReport) -> str:
    runs = "; ".join(
        f"graphs {run.graphs}: {run.batch_ms} ms, error {run.logprob_error:.1e}"
        for run in family.runs
    )
    return (
        f"{family.name:<24}{runs}  {'ok' if family.ok else 'FAILED: '}{'; '.join(family.problems)}"
    )
