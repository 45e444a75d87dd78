"""Outrider over HTTP beside llama.cpp and transformers, then its start-up time and memory."""

import argparse
import sys
from contextlib import ExitStack

import msgspec
import psutil

from ops.benchmarks.timers import over_http, peer, report
from outrider.bench.workloads import WORKLOADS
from outrider.checkpoint import hub
from outrider.config.footprint import estimate_for
from outrider.launch.background import BackgroundServer, background_server
from outrider.protocol.settings import Settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("model", help="a folder or hub id of a plain Llama model")
    parser.add_argument("--peer-python", required=True, help="has llama-cpp-python and gguf")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--without-transformers", action="store_true")
    args, flags = parser.parse_known_args()
    folder = hub.fetch_model(args.model)
    pythons = {"llama": args.peer_python}
    if not args.without_transformers:
        pythons["transformers"] = sys.executable

    with ExitStack() as stack:
        server = stack.enter_context(background_server([args.model, *flags]))
        info = server.call("/server_info")
        settings = msgspec.convert(info, Settings)
        print(f"{settings.cpu_threads} threads, {info['kernel_variant']} kernels")
        print(f"Ready in {server.ready_s:.1f} s. {_memory(server, settings)}", flush=True)
        timers = {"outrider": over_http(server, settings)}
        for name, python in pythons.items():
            timers[name] = stack.enter_context(peer(python, name, folder, settings))
        report(timers, {name: WORKLOADS[name] for name in args.workloads}, args.repeat)
        print(f"Afterwards: {_memory(server, settings)}")


def _memory(server: BackgroundServer, settings: Settings) -> str:
    launcher, groups = psutil.Process(server.pid), server.call("/server_info")["kv_groups"]
    total = sum(p.memory_full_info().pss for p in [launcher, *launcher.children()]) / 1e6
    weights = estimate_for(settings).weight_bytes / 1e6
    page_bytes = ((g["total_pages"] - g["free_pages"]) * g["token_bytes"] for g in groups)
    used = sum(page_bytes) * settings.page_size / 1e6
    rest = total - weights - used
    return f"PSS {total:.0f} MB = weights {weights:.0f} + KV in use {used:.0f} + {rest:.0f}."


if __name__ == "__main__":
    main()
