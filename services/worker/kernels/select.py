"""Opening the configured back end, and saying so when it is slower than the machine allows."""

import os

import structlog
import torch

from outrider.errors import UserError
from outrider.protocol.settings import Settings
from outrider.worker.kernels.interface import Kernels
from outrider.worker.kernels.native import library
from outrider.worker.kernels.native.backend import PANEL, NativeKernels
from outrider.worker.kernels.reference import ReferenceKernels

ISA_VARIABLE = "OUTRIDER_CPU_ISA"

log = structlog.get_logger()


def open_kernels(settings: Settings) -> Kernels:
    return {"native": _open_native, "torch": _open_reference}[settings.kernel_backend](settings)


def _open_reference(settings: Settings) -> Kernels:
    advice = (
        "; --kernel-backend native is faster, and is built when a C++ compiler is installed"
        if settings.device == "cpu"
        else ""
    )
    log.warning(f"The torch kernels are slow, and their output varies with the batch{advice}")
    return ReferenceKernels(torch.device(settings.device), getattr(torch, settings.dtype))


def _open_native(settings: Settings) -> Kernels:
    compiled = library.load_installed()
    runnable = library.instruction_sets(compiled)
    chosen = os.environ.get(ISA_VARIABLE, "").strip().lower() or runnable[0]
    if chosen not in runnable:
        raise UserError(f"{ISA_VARIABLE}={chosen}: this CPU runs only {', '.join(runnable)}")
    if chosen != runnable[0]:
        log.warning(f"{ISA_VARIABLE} forces {chosen} kernels; {runnable[0]} would be faster")
    elif chosen == "portable":
        log.warning(
            "This CPU has none of AVX2, AVX-512 and NEON, so slow portable kernels are used"
        )
    if settings.page_size % PANEL:
        log.warning(f"Attention is slower when --page-size is not a multiple of {PANEL}")
    return NativeKernels(library.Executor(compiled, chosen, settings.cpu_threads))
