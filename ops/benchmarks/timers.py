"""Timing engines on the same workloads.

They take turns, so that a slow spell of the machine touches all of them, and each keeps its fastest
run of each workload.
"""

import asyncio
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from ops.benchmarks.peers import Task
from outrider.bench.client import Pacing, connect
from outrider.bench.workloads import WARM_UP, Workload
from outrider.launch.background import BackgroundServer
from outrider.protocol.settings import Settings

Timer = Callable[[Workload], float]


def report(timers: dict[str, Timer], workloads: Mapping[str, Workload], repeat: int) -> None:
    ours, *peers = timers
    for timer in timers.values():
        timer(WARM_UP)
    titles = [*(f"{name} tok/s" for name in timers), *(f"over {name}" for name in peers)]
    print(f"{'':<10}", *(f"{title:>19}" for title in titles))
    for name, workload in workloads.items():
        rounds = [{who: timer(workload) for who, timer in timers.items()} for _ in range(repeat)]
        rates = {who: workload.counted_tokens / min(r[who] for r in rounds) for who in timers}
        cells = [f"{rate:.1f}" for rate in rates.values()]
        cells += [f"{rates[ours] / rates[peer]:.2f}" for peer in peers]
        print(f"{name:<10}", *(f"{cell:>19}" for cell in cells), flush=True)


def over_http(server: BackgroundServer, settings: Settings) -> Timer:
    async def run(workload: Workload) -> float:
        async with connect(server.url, "", settings.model.vocab_size, "") as client:
            return (await client.run(workload, Pacing())).seconds

    return lambda workload: asyncio.run(run(workload))


@contextmanager
def peer(python: str, name: str, folder: Path, settings: Settings) -> Iterator[Timer]:
    command = [python, "-m", f"ops.benchmarks.{name}_peer", str(folder), str(settings.cpu_threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as p:

        def measure(workload: Workload) -> float:
            assert p.stdin and p.stdout
            task = Task(*workload.draw(settings.model.vocab_size), workload.output_tokens)
            print(json.dumps(asdict(task)), file=p.stdin, flush=True)
            return float(p.stdout.readline() or sys.exit(f"the {name} peer failed"))

        yield measure
