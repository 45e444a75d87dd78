"""Outrider over HTTP beside llama.cpp and transformers, then its start-up time and memory.

The engines take turns, so that a slow spell of the machine touches all of them, and each keeps its
fastest run of each workload.
"""

import argparse
import asyncio
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import msgspec
import psutil

from ops.benchmarks.peers import Task
from outrider.bench.client import Pacing, connect
from outrider.bench.workloads import WARM_UP, WORKLOADS, Workload
from outrider.checkpoint import hub
from outrider.config.footprint import estimate
from outrider.launch.background import BackgroundServer, background_server
from outrider.protocol.settings import Settings

Timer = Callable[[Workload], float]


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
        timers = {"outrider": _over_http(server, settings)}
        for name, python in pythons.items():
            timers[name] = stack.enter_context(_peer(python, name, folder, settings))
        for timer in timers.values():
            timer(WARM_UP)
        _report(timers, args.workloads, args.repeat)
        print(f"Afterwards: {_memory(server, settings)}")


def _report(timers: dict[str, Timer], names: list[str], repeat: int) -> None:
    ours, *peers = timers
    titles = [*(f"{name} tok/s" for name in timers), *(f"over {name}" for name in peers)]
    print(f"{'':<10}", *(f"{title:>19}" for title in titles))
    for name in names:
        workload = WORKLOADS[name]
        rounds = [{who: timer(workload) for who, timer in timers.items()} for _ in range(repeat)]
        rates = {who: workload.counted_tokens / min(r[who] for r in rounds) for who in timers}
        cells = [f"{rate:.1f}" for rate in rates.values()]
        cells += [f"{rates[ours] / rates[peer]:.2f}" for peer in peers]
        print(f"{name:<10}", *(f"{cell:>19}" for cell in cells), flush=True)


def _over_http(server: BackgroundServer, settings: Settings) -> Timer:
    async def run(workload: Workload) -> float:
        async with connect(server.url, "", settings.model.vocab_size, "") as client:
            return (await client.run(workload, Pacing())).seconds

    return lambda workload: asyncio.run(run(workload))


@contextmanager
def _peer(python: str, name: str, folder: Path, settings: Settings) -> Iterator[Timer]:
    command = [python, "-m", f"ops.benchmarks.{name}_peer", str(folder), str(settings.cpu_threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as p:

        def measure(workload: Workload) -> float:
            assert p.stdin and p.stdout
            task = Task(*workload.draw(settings.model.vocab_size), workload.output_tokens)
            print(json.dumps(asdict(task)), file=p.stdin, flush=True)
            return float(p.stdout.readline() or sys.exit(f"the {name} peer failed"))

        yield measure


def _memory(server: BackgroundServer, settings: Settings) -> str:
    launcher, groups = psutil.Process(server.pid), server.call("/server_info")["kv_groups"]
    total = sum(p.memory_full_info().pss for p in [launcher, *launcher.children()]) / 1e6
    types = settings.dtype, settings.kv_cache_dtype, settings.quantization
    weights = estimate(settings.model, *types).weight_bytes / 1e6
    page_bytes = ((g["total_pages"] - g["free_pages"]) * g["token_bytes"] for g in groups)
    used = sum(page_bytes) * settings.page_size / 1e6
    rest = total - weights - used
    return f"PSS {total:.0f} MB = weights {weights:.0f} + KV in use {used:.0f} + {rest:.0f}."


if __name__ == "__main__":
    main()
