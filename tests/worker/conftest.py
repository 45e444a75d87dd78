import platform

import pytest

from outrider.worker.kernels.native import library
from outrider.worker.kernels.native.backend import NativeKernels
from tests.support.programs import require
from tests.worker.cases import interpreted
from tests.worker.remote import RemoteExecutor, build

INSTRUCTION_SETS = ["portable", "avx2", "avx512", "avx512bf16", "neon"]
SANITIZED = [pytest.param(f"{name}-sanitized", marks=pytest.mark.slow) for name in INSTRUCTION_SETS]


@pytest.fixture(scope="session")
def sanitized_runner(tmp_path_factory):
    flags = "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    return build(require("g++"), tmp_path_factory.mktemp("sanitized") / "runner", *flags)


@pytest.fixture(scope="session")
def arm_runner(tmp_path_factory):
    compiler, emulator = require("aarch64-linux-gnu-g++"), require("qemu-aarch64")
    return [emulator, build(compiler, tmp_path_factory.mktemp("arm") / "runner", "-static")]


@pytest.fixture(params=[*INSTRUCTION_SETS, *SANITIZED])
def native(request):
    """The native kernels of each instruction set that can run here, NEON by emulation."""
    yield from open_native(request)


@pytest.fixture(params=[*INSTRUCTION_SETS, *SANITIZED, "triton"])
def kernels(request):
    """Those, and the Triton kernels in the interpreter, with float32 activations."""
    if request.param == "triton":
        yield interpreted()
    else:
        yield from open_native(request)


def open_native(request):
    name, _, sanitized = request.param.partition("-")
    installed = library.load_installed()
    if name in library.instruction_sets(installed):
        if not sanitized:
            yield NativeKernels(library.Executor(installed, name, threads=3))
            return
        command = [request.getfixturevalue("sanitized_runner")]
    elif request.param == "neon":
        command = request.getfixturevalue("arm_runner")
    else:
        pytest.skip(f"this {platform.machine()} CPU lacks {name}")
    executor = RemoteExecutor(command, name)
    with executor.process:
        yield NativeKernels(executor)
