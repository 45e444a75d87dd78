"""The command line of `outrider plan`, and its report."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import structlog
from msgspec.structs import asdict

from outrider import logs
from outrider.config import flags, values
from outrider.config.arguments import Arguments, parse
from outrider.config.downloads import configure_downloads
from outrider.config.flag import optional, switch
from outrider.config.footprint import cache_groups, gib
from outrider.config.machine import Machine, inspect
from outrider.config.notices import notices
from outrider.config.resolve import describe, inspect_machine
from outrider.config.roles import log_level
from outrider.plan.shares import rank_report, rank_table
from outrider.protocol.settings import Settings

USAGE = """\
usage: outrider plan MODEL [--device-memory SIZE] [--json] [FLAG ...]

Builds the model on the meta device, from config.json alone, and reports each rank's share and the
room left for KV. It takes the flags of outrider serve, and exits with 1 if it does not fit.

  --device-memory SIZE  Free memory, such as 96GiB, of each GPU that is not here (or of a host, with
                        --device cpu). Default: what this machine's device has free.
  --json                Print one object."""
JSON = switch("--json", "")
DEVICE_MEMORY = optional("--device-memory", values.memory, "what is free", "")

Report = dict[str, Any]

log = structlog.get_logger()


def plan(words: Sequence[str]) -> None:
    if "--help" in words or "-h" in words:
        print(USAGE)
        return
    report: Report = {"fits": False}
    as_json = JSON.name in words  # A wrong flag is reported in the object too.
    try:
        args = parse(words, (JSON, DEVICE_MEMORY), os.environ)
        as_json = args[JSON]
        logs.configure(log_level(args), "plan")
        configure_downloads(args)
        settings = describe(args, _machine(args))
        for notice in notices(args, settings):
            log.warning(notice)
        _measure(settings, report)
    except Exception as error:
        report["error"] = str(error)
        raise
    finally:
        if as_json:
            print(json.dumps(report))
        elif "parameters" in report:
            print(_table(report))


def _machine(args: Arguments) -> Machine:
    if (memory := args[DEVICE_MEMORY]) is None:
        return inspect_machine(args)
    host = replace(inspect("cpu", 0), memory_bytes=memory)
    if args[flags.DEVICE] == "cpu":
        return host
    return replace(host, device="cuda", triton="compiler")


def _measure(settings: Settings, report: Report) -> None:
    from outrider.worker.building import measure  # Only now, since torch takes seconds to import.

    footprint = measure(settings)
    report |= {
        "architecture": settings.model.architecture,
        "parameters": footprint.parameters,
        "mtp_layers": settings.model.mtp_layers,
        "dtype": settings.dtype,
        "quantization": settings.quantization,
        "kv_cache_dtype": settings.kv_cache_dtype,
        "device": settings.device,
        "device_memory_bytes": settings.memory_bytes,
        "mem_fraction_static": settings.mem_fraction_static,
        **asdict(settings.topology),
        "weight_bytes_per_rank": footprint.weight_bytes,
        "buffer_bytes": footprint.buffer_bytes,
        "kv_bytes_per_token": footprint.token_bytes,
        "window_kv_bytes_per_request": footprint.window_bytes(settings.page_size, 1, 0),
        "context_length": settings.context_length,
        "max_total_tokens": 0,
        "max_running_requests": 0,
        "ranks": [rank_report(settings, rank) for rank in range(settings.topology.ranks)],
    }
    report["max_total_tokens"] = cache_groups(settings, footprint).full.pages * settings.page_size
    report |= {"max_running_requests": settings.max_running_requests, "fits": True}


def _table(report: Report) -> str:
    def shown(name: str, value: object) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        if not isinstance(value, int):
            return str(value)
        return f"{value:,}" + (f" ({gib(value)})" if "bytes" in name and value > 1 << 24 else "")

    names = [*(name for name in report if name not in ("fits", "error", "ranks")), "fits"]
    lines = [f"{name:<29}{shown(name, report[name])}" for name in names]
    return "\n".join([*lines, "", *rank_table(report["ranks"])] if report["ranks"][1:] else lines)
