"""What this machine offers, found without importing torch into the launcher."""

import importlib.util
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil

from outrider.errors import UserError
from outrider.protocol.settings import Device

CGROUP = Path("/sys/fs/cgroup")

# Measured in a process that has opened the GPU, as the worker will have.
_GPU_PROBE = """
import sys, torch
first, wanted = map(int, sys.argv[1:])
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
if 0 < count <= first and wanted == 1:
    sys.exit(f"--base-gpu-id is {first}, but the visible GPUs are 0 to {count - 1}")
if 0 < count < first + wanted:
    sys.exit(f"{wanted} ranks here need GPUs {first} to {first + wanted - 1}, of {count} visible")
print(min(torch.cuda.mem_get_info(first + i)[0] for i in range(wanted)) if count else 0)
"""


@dataclass(frozen=True, slots=True)
class Machine:
    device: Device
    memory_bytes: int  # Available now: on the host, or on the fullest of the GPUs.
    cores: int
    native_kernels: bool
    triton: Literal["missing", "compiler", "interpreter"]

    def share(self, ranks: int) -> "Machine":
        """What each of so many ranks gets. Each has a GPU of its own."""
        memory = self.memory_bytes // (ranks if self.device == "cpu" else 1)
        return replace(self, memory_bytes=max(1, memory), cores=max(1, self.cores // ranks))


def inspect(device: str, first_gpu: int, gpus: int = 1) -> Machine:
    gpu_bytes = 0 if device == "cpu" else _free_gpu_bytes(first_gpu, gpus)
    if device == "cuda" and not gpu_bytes:
        raise UserError("--device cuda: torch finds no GPU; is it a CUDA or ROCm build?")
    return Machine(
        device="cuda" if gpu_bytes else "cpu",
        memory_bytes=gpu_bytes or available_memory(CGROUP),
        cores=allowed_cores(CGROUP),
        native_kernels=importlib.util.find_spec("outrider.worker._native") is not None,
        triton=_triton_mode(),
    )


def _triton_mode() -> Literal["missing", "compiler", "interpreter"]:
    if importlib.util.find_spec("triton") is None:
        return "missing"
    interprets = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    return "interpreter" if interprets else "compiler"


def allowed_cores(cgroup: Path) -> int:
    """The affinity mask, narrowed by a container's CPU quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    quota = _numbers(cgroup / "cpu.max") or (
        _numbers(cgroup / "cpu/cpu.cfs_quota_us") + _numbers(cgroup / "cpu/cpu.cfs_period_us")
    )
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def available_memory(cgroup: Path) -> int:
    """What the system can give, narrowed by a container's memory limit."""
    limits = _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([int(psutil.virtual_memory().available), *limits])


def _numbers(path: Path) -> list[int]:
    """No limit is written as "max" or -1, and neither counts as a number here."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []


def _free_gpu_bytes(first: int, count: int) -> int:
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        raise UserError("torch is not installed")
    version = Path(torch.origin).with_name("version.py").read_text()
    gpu_build = re.search(r"^(cuda|hip)\b.*= *['\"]", version, re.MULTILINE)
    driver = any(Path("/dev", node).exists() for node in ("nvidiactl", "kfd", "dxg"))
    if not (gpu_build and driver):  # Importing torch takes seconds, so rule it out first.
        return 0
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _GPU_PROBE, str(first), str(count)],
        capture_output=True,
        text=True,
    )
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise UserError(f"cannot open the GPU (--device cpu does without): {reason}")
    return int(probe.stdout.split()[-1])
