"""Checking each kernel against the float32 reference, and timing it."""

import math
import traceback
from collections.abc import Iterator, Sequence

import torch
from msgspec import Struct
from torch import Tensor

from outrider.selftest.cases import cases
from outrider.selftest.cases.trial import Case, Trial
from outrider.selftest.inputs import Inputs, Scale
from outrider.selftest.timing import Clock, Peaks, Work, best_seconds
from outrider.worker.kernels.interface import Kernels, NotRecordable
from outrider.worker.kernels.reference.backend import ReferenceKernels

# Of a row's largest value: four roundings of a 16-bit type; for float32, a long sum reordered.
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-4}


class KernelReport(Struct, frozen=True):
    name: str
    case: str
    ok: bool
    error: float
    time_us: float
    torch_us: float
    bound: str  # "bandwidth" or "flops": the one that allows the call less speed.
    share: float  # Of the device's measured peak in that.


class Crash(Struct, frozen=True):
    name: str
    case: str
    ok: bool
    problem: str


def check_kernels(
    kernels: Kernels, dtype: torch.dtype, scale: Scale, clock: Clock, peaks: Peaks
) -> Iterator[KernelReport | Crash]:
    for case in cases(scale):
        try:
            yield _check(case, Inputs(kernels, dtype, scale), clock, peaks)
        except Exception as error:  # The other kernels' results still help.
            traceback.print_exc()
            yield Crash(case.kernel, case.label, False, f"{type(error).__name__}: {error}")
            try:
                clock.seconds(lambda: None)
            except RuntimeError:  # A fault on a GPU ends this process's use of it.
                return


def _check(case: Case, given: Inputs, clock: Clock, peaks: Peaks) -> KernelReport:
    reference = ReferenceKernels(given.kernels.device, torch.float32)
    expected = case.prepare(Inputs(reference, given.dtype, given.scale)).run()
    trial = case.prepare(given)
    error = worst_error(trial.run(), expected, trial.near_ties)
    ours = best_seconds(clock, _without_python(given.kernels, trial), given.scale.runs)
    theirs = best_seconds(clock, trial.in_torch, 1 + given.scale.runs)
    least = {
        "bandwidth": trial.moved_bytes / peaks.bytes_per_s,
        "flops": trial.flops / peaks.flops_per_s,
    }
    bound = max(least, key=least.__getitem__)
    ok = error <= max(TOLERANCES[given.dtype], trial.rounding)
    times = round(ours * 1e6, 1), round(theirs * 1e6, 1)
    return KernelReport(case.kernel, case.label, ok, error, *times, bound, least[bound] / ours)


def _without_python(kernels: Kernels, trial: Trial) -> Work:
    try:
        return kernels.record(trial.run).replay
    except NotRecordable:
        return trial.run


def worst_error(
    outputs: Sequence[Tensor], expected: Sequence[Tensor], near_ties: bool = False
) -> float:
    """Relative to a row's largest finite value. Infinite for a NaN, or an integer that differs."""
    worst = 0.0
    for got, wanted in zip(outputs, expected, strict=True):
        if got.shape != wanted.shape:
            return math.inf
        if got.is_floating_point():
            barred = wanted == -math.inf
            size = wanted.masked_fill(barred, 0).abs().amax(-1, keepdim=True).float()
            errors = ((got.float() - wanted).abs() / size.clamp(min=1e-30)).nan_to_num(math.inf)
            errors[barred & (got == wanted)] = 0
        else:
            errors = torch.where(got == wanted, 0, math.inf)
        by_row = errors.reshape(len(errors), -1).amax(1).sort(descending=True).values
        worst = max(worst, float(by_row[len(by_row) // 16 if near_ties else 0]))
    return worst
