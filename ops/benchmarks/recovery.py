"""The pause that streams see when a process is killed, beside start-up and prefill times."""

import argparse
import asyncio
import json
import os
import signal
import time
from itertools import pairwise
from typing import Any

import aiohttp

from outrider.launch.background import BackgroundServer, background_server

STREAMS, PROMPT_TOKENS, TOKENS_BEFORE = 16, 128, 64
ROLES = "worker", "detokenizer", "scheduler"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are the server's.")
    parser.add_argument("model")
    args, flags = parser.parse_known_args()
    print(f"{'killed':<12}{'pause':>8}{'start-up':>10}{'prefill':>9}{'allowed':>9}")
    for role in ROLES:
        with background_server([args.model, "--incremental-streaming-output", *flags]) as server:
            pause_s, tokens = asyncio.run(_pause(server, role))
            server.call("/flush_cache?timeout=60", {})
            prefill_s, start_s = _prefill(server, tokens), server.ready_s
        allowed_s = start_s + prefill_s + 1
        print(f"{role:<12}{pause_s:>8.2f}{start_s:>10.2f}{prefill_s:>9.2f}{allowed_s:>9.2f}")


def _body(prompts: object, tokens: int) -> dict[str, Any]:
    return {"input_ids": prompts, "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}}


def _prompt(number: int, tokens: int) -> list[int]:
    return [100 + number, *range(200, 199 + tokens)]


async def _pause(server: BackgroundServer, role: str) -> tuple[float, list[int]]:
    """The longest gap of any stream, and how long each was at the kill."""
    (pid,) = (p["pid"] for p in server.call("/server_info")["processes"] if p["role"] == role)
    times: list[list[float]] = [[] for _ in range(STREAMS)]

    async def read(http: aiohttp.ClientSession, number: int) -> None:
        body = _body(_prompt(number, PROMPT_TOKENS), 2 * TOKENS_BEFORE) | {"stream": True}
        async with http.post(f"{server.url}/generate", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    times[number] += [time.monotonic()] * len(json.loads(line[6:])["output_ids"])

    async with aiohttp.ClientSession() as http:
        readers = asyncio.gather(*(read(http, number) for number in range(STREAMS)))
        while min(map(len, times)) < TOKENS_BEFORE:
            await asyncio.sleep(0.005)
        os.kill(pid, signal.SIGKILL)
        killed, lengths = time.monotonic(), [PROMPT_TOKENS + len(own) for own in times]
        await readers
    return max(b - a for own in times for a, b in pairwise(own) if b > killed), lengths


def _prefill(server: BackgroundServer, lengths: list[int]) -> float:
    started = time.monotonic()
    server.call("/generate", _body([_prompt(n, size) for n, size in enumerate(lengths)], 1))
    return time.monotonic() - started


if __name__ == "__main__":
    main()
