"""Serving a tiny model of each family, with graphs and drafts and without, beside the reference."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.client import HTTPException
from pathlib import Path
from random import Random
from typing import Any

import torch
from msgspec import Struct

from outrider.checkpoint.spec import read_spec
from outrider.config.arguments import parse
from outrider.config.machine import inspect
from outrider.config.resolve import describe
from outrider.errors import UserError
from outrider.launch.background import BackgroundServer, background_server
from outrider.protocol.control import CacheGroups, FullCache, WindowCache
from outrider.selftest.checkpoints import TINY, Config, tiny_for_ranks, write_description
from outrider.worker.building import load_model, measure
from outrider.worker.kernels.reference.backend import ReferenceKernels
from outrider.worker.parallel.groups import ONE_RANK
from outrider.worker.state import new_state

OUTPUT_TOKENS = 5
# The long prompt takes several chunks, three rows are padded to four, and two graphs share memory.
SMALL = (
    "--load-format dummy --max-total-tokens 1024 --max-running-requests 4 "
    "--chunked-prefill-size 20 --disable-radix-cache"
)
SPECULATING = "--cuda-graph-bs 1 4 --speculative-num-steps 2 --disable-adaptive-speculation"
REFERENCE = ["--device", "cpu", "--kernel-backend", "torch"]
LOGPROB_TOLERANCES = {"bfloat16": 0.1, "float16": 0.02, "float32": 1e-3}

Prompts = Sequence[list[int]]


class Run(Struct, frozen=True):
    graphs: str
    logprob_error: float
    ready_s: float
    batch_ms: float


class FamilyReport(Struct, frozen=True):
    name: str
    ok: bool
    problems: list[str]
    runs: list[Run]


def check_families(
    flags: Sequence[str], dtype: str, exact: bool, longest: int, cores: int = 1
) -> Iterator[FamilyReport]:
    """With `exact`, answers must also be bit-identical in both modes, and alone."""
    check = partial(_check, flags=flags, dtype=dtype, exact=exact, longest=longest)
    with ThreadPoolExecutor(min(4, max(1, cores // 4))) as pool:  # A GPU's kernels compile slowly.
        yield from pool.map(check, TINY, TINY.values())


def check_layouts(
    flags: Sequence[str], dtype: str, exact: bool, longest: int, ranks: int
) -> Iterator[FamilyReport]:
    """Every matrix sliced; then DP attention with each dispatcher, and experts that keep moving."""
    groups, models = 2 if ranks % 2 == 0 else ranks, tiny_for_ranks(ranks)
    moving = f"--ep-num-redundant-experts {ranks} --enable-eplb --eplb-rebalance-num-iterations 1"
    for name, layout in (
        ("glm_moe_dsa", ""),
        ("mimo_v2_flash", f"--attn-dp-size {groups} --moe-a2a-backend all_to_all"),
        ("mimo_v2_flash", f"--attn-dp-size {groups} --ep-size {ranks} {moving}"),
    ):
        yield _check(name, models[name], [*flags, *layout.split()], dtype, exact, longest)


def _check(
    name: str, config: Config, flags: Sequence[str], dtype: str, exact: bool, longest: int
) -> FamilyReport:
    prompts = [Random(length).choices(range(3, 512), k=length) for length in (1, 5, longest)]
    # In 16 bits a near tie may pick another expert or key, which moves that token a long way.
    chooses = "num_experts" in config and dtype != "float32"
    drafter = "NEXTN" if read_spec(config, name).mtp_layers else "NGRAM"
    modes = {
        "on": [*SPECULATING.split(), "--speculative-algorithm", drafter],
        "off": ["--disable-cuda-graph"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        model = [
            str(write_description(Path(scratch), config)),
            *SMALL.split(),
            "--dtype",
            dtype,
        ]
        try:
            runs, same = _serve(model, modes, flags, prompts, statistics.median if chooses else max)
        except (UserError, OSError, HTTPException) as error:
            return FamilyReport(name, False, [str(error)], [])
    problems = [
        f"with graphs {run.graphs}, logprobs are {run.logprob_error:.3g} from the reference's"
        for run in runs
        if not run.logprob_error <= LOGPROB_TOLERANCES[dtype] / (2 if chooses else 1)
    ]
    if exact and not same:
        problems.append("the answer changes with the schedule")
    return FamilyReport(name, not problems, problems, runs)


def _serve(
    model: list[str],
    modes: Mapping[str, Sequence[str]],
    flags: Sequence[str],
    prompts: Prompts,
    summarise: Callable[[list[float]], float],
) -> tuple[list[Run], bool]:
    lines = [[*model, *flags, *mode] for mode in modes.values()]
    runs, answers = [], []
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(lines)) as pool:
            servers = list(pool.map(stack.enter_context, map(background_server, lines)))
        reference = _Reference(model)
        for mode, server in zip(modes, servers, strict=True):
            alone = _generate(server, prompts[-1:])
            started = time.perf_counter()
            together = _generate(server, prompts)
            batch_ms = round(1000 * (time.perf_counter() - started), 1)
            errors = [
                e for pair in zip(prompts, together, strict=True) for e in reference.errors(*pair)
            ]
            server.call("/health")
            runs.append(Run(mode, summarise(errors), round(server.ready_s, 1), batch_ms))
            answers += [together, [*together[:-1], *alone]]
    return runs, all(answer == answers[0] for answer in answers)


def _generate(server: BackgroundServer, prompts: Prompts) -> list[Any]:
    """For each prompt, a [logprob, token id, None] for each output token."""
    sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": OUTPUT_TOKENS}
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    return [r["meta_info"]["output_token_logprobs"] for r in server.call("/generate", body)]


class _Reference:
    """The torch kernels on the CPU, in one pass and without a scheduler."""

    def __init__(self, model: list[str]) -> None:
        settings = describe(parse([*model, *REFERENCE]), inspect("cpu", 0))
        self._kernels = ReferenceKernels(torch.device("cpu"), getattr(torch, settings.dtype))
        whole = settings.max_total_tokens // settings.page_size
        windows = tuple(
            WindowCache(whole, 0, size) for size in measure(settings).window_token_bytes
        )
        self._groups = CacheGroups(FullCache(whole, 0), windows)
        self._model = load_model(
            settings, self._kernels, ONE_RANK, self._groups, settings.max_total_tokens
        ).model

    def errors(self, prompt: list[int], output: list[Any]) -> list[float]:
        """It scores the same tokens, so a near tie cannot send the two down other paths.

        Each logprob must be close to the reference's for that token, and to that of its best token.
        """
        if len(output) != OUTPUT_TOKENS:
            return [math.inf] * OUTPUT_TOKENS
        tokens = torch.tensor([*prompt, *(token for _, token, _ in output)])
        count = len(tokens) - 1
        state = new_state(2, count, 1, self._kernels.device, len(self._groups.in_order))
        state.tokens[1], state.page_table[:, 1] = tokens, torch.arange(count)
        rows = torch.tensor([1], dtype=torch.int32), torch.tensor([0, count], dtype=torch.int32)
        hidden = self._model.hidden_states(self._kernels.advance(state, *rows, count, count))
        logprobs = self._model.logits(hidden[-OUTPUT_TOKENS:]).float().log_softmax(-1)
        return [
            max(abs(ours - float(row[token])), abs(ours - float(row.max())))
            for (ours, token, _), row in zip(output, logprobs, strict=True)
        ]
