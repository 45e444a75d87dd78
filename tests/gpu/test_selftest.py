import json
import math
import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch

from outrider.checkpoint.families import DIALECTS
from outrider.cli import main
from outrider.selftest import collectives, command, families
from outrider.selftest.checkpoints import TINY
from outrider.selftest.kernels import check_kernels, worst_error
from outrider.selftest.timing import Peaks
from outrider.worker.kernels.interface import Kernels
from outrider.worker.kernels.native.backend import NativeKernels
from outrider.worker.kernels.select import KernelChoice
from outrider.worker.parallel.groups import Alone
from tests.support.server import OUTRIDER, run_outrider
from tests.worker.cases import HOST, REFERENCE, interpreted

SMALL = command.scale_for(KernelChoice("triton", HOST, torch.float32, 1, False, 16))
NOT_KERNELS = {"record"}


class NoClock:
    def seconds(self, work):
        return 1.0


def failures(kernels, dtype):
    reports = list(check_kernels(kernels, dtype, SMALL, NoClock(), Peaks(1, 1)))
    assert len(reports) > 20
    return {report.name for report in reports if not report.ok}


def check_json(done):
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    interface = {name for name in vars(Kernels) if not name.startswith("_")} - NOT_KERNELS
    assert {kernel["name"] for kernel in report["kernels"]} == interface
    for kernel in report["kernels"]:
        assert kernel["ok"] and min(kernel["time_us"], kernel["torch_us"], kernel["share"]) > 0
    assert [family["name"] for family in report["families"]] == list(TINY)
    for family in report["families"]:
        assert family["ok"] and [run["graphs"] for run in family["runs"]] == ["on", "off"]
    return report


def test_it_passes_offline_and_names_every_kernel_and_family():
    words, offline = [*OUTRIDER, "selftest", "--json"], os.environ | {"HF_HUB_OFFLINE": "1"}
    report = check_json(subprocess.run(words, capture_output=True, text=True, env=offline))
    assert report["ok"] and report["kernel_backend"] == "native"
    assert set(TINY) == {dialect.model_type for dialect in DIALECTS.values()}


@pytest.mark.slow
def test_with_ranks_it_checks_every_collective_over_every_transport():
    done = run_outrider("selftest", "--tp-size", 2, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    names = "all_reduce", "all_gather", "reduce_scatter", "all_to_all"
    passed = {
        (c["name"], c["transport"]) for c in report["collectives"] if c["ok"] and c["time_us"]
    }
    assert passed >= set(product(names, ["gloo", "gloo, in rank order", "shared memory"]))
    assert [family["ok"] for family in report["families"]] == [True] * 3


def test_a_wrong_collective_is_a_mismatch():
    class Doubling(Alone):
        def all_reduce(self, x):
            return 2 * x

    with mock.patch.object(collectives.dist, "all_reduce"):
        reports = list(collectives._check_group(REFERENCE, "", Doubling()))
    assert {report.name for report in reports if not report.ok} == {"all_reduce"}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [[], ["--enable-deterministic-inference"]])
def test_it_passes_in_the_interpreter(mode):
    words = [sys.executable, "-m", "outrider", "selftest", "--json", "--kernel-backend", "triton"]
    check_json(subprocess.run([*words, *mode], capture_output=True, text=True))


@pytest.mark.parametrize(
    ("dtype", "deterministic"),
    [
        (torch.bfloat16, False),
        pytest.param(torch.float16, True, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, True, marks=pytest.mark.slow),
        pytest.param(torch.float16, False, marks=pytest.mark.slow),
    ],
)
def test_the_triton_kernels_pass_in_16_bits(dtype, deterministic):
    assert failures(interpreted(dtype, deterministic), dtype) == set()


def test_wrong_and_crashing_kernels_fail_it(monkeypatch, capsys):
    def crash(*_):
        raise RuntimeError("illegal memory access")

    def too_sharp(self, q, cache, batch, scale, sinks):
        return attend(self, q, cache, batch, scale * 1.05, sinks)

    attend = NativeKernels.attend
    monkeypatch.setattr(NativeKernels, "attend", too_sharp)
    monkeypatch.setattr(NativeKernels, "silu_mul", crash)
    monkeypatch.setattr(command, "scale_for", lambda _: SMALL)
    monkeypatch.setattr(command, "check_families", lambda *_: [])
    monkeypatch.setattr(command.logs, "configure", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["outrider", "selftest", "--json"])
    with (
        torch.no_grad(),
        pytest.raises(SystemExit, match=r"failed: silu_mul, attend, experts, some_experts$"),
    ):
        main()
    output = capsys.readouterr()
    assert not json.loads(output.out)["ok"]
    assert "MISMATCH" in output.err and "illegal memory access" in output.err


@pytest.mark.parametrize(
    ("name", "flags", "problem"),
    [
        ("llama", ["--json-model-override-args", '{"rope_theta": 50}'], "from the reference's"),
        ("glm_moe_dsa", ["--hf-overrides", '{"routed_scaling_factor": 2}'], "from the reference's"),
        ("llama", ["--page-size", "0"], "did not start"),
    ],
)
def test_a_wrong_or_failing_server_fails_its_family(name, flags, problem):
    with mock.patch.object(families, "TINY", {name: TINY[name]}):
        (report,) = families.check_families(flags, "bfloat16", exact=True, longest=30)
    assert not report.ok and problem in report.problems[0]


def test_a_fault_that_ends_the_use_of_the_device_is_reported_once():
    class Poisoned:
        def seconds(self, work):
            raise RuntimeError("illegal memory access")

    (report,) = check_kernels(interpreted(), torch.float32, SMALL, Poisoned(), Peaks(1, 1))
    assert not report.ok and "illegal memory access" in report.problem


def test_nan_and_a_wrong_integer_are_mismatches():
    ones = torch.ones(2, 3)
    assert worst_error([ones * 1.5], [ones]) == 0.5
    assert worst_error([ones * math.nan], [ones]) > 1e30
    assert worst_error([ones.int() * 1000], [ones.int() * 1001]) == math.inf


def test_a_flag_that_it_would_ignore_is_refused():
    assert "does not take --port" in run_outrider("selftest", "--port", 1).stderr


@pytest.mark.slow
def test_the_decode_benchmark_runs():
    words = [sys.executable, "-m", "ops.benchmarks.decode_limit", "--shapes", "SmolLM2-135M"]
    assert "of the bandwidth" in subprocess.check_output(
        words, cwd=Path(__file__).parents[2], text=True
    )
