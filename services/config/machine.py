"""What this machine offers, found without importing torch into the launcher."""

import importlib.util
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from outrider.errors import UserError
from outrider.protocol.settings import Device

_GPU_PROBE = "import torch; print(torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0)"


@dataclass(frozen=True, slots=True)
class Machine:
    device: Device
    memory_bytes: int  # Available on that device now.
    cores: int
    native_kernels: bool


def inspect(device: str) -> Machine:
    gpu_bytes = 0 if device == "cpu" else _free_gpu_bytes()
    if device == "cuda" and not gpu_bytes:
        raise UserError("--device cuda: torch finds no GPU; is it a CUDA or ROCm build?")
    cgroup = Path("/sys/fs/cgroup")
    return Machine(
        device="cuda" if gpu_bytes else "cpu",
        memory_bytes=gpu_bytes or available_memory(cgroup),
        cores=allowed_cores(cgroup),
        native_kernels=importlib.util.find_spec("outrider.worker._native") is not None,
    )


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


def _free_gpu_bytes() -> int:
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        raise UserError("torch is not installed")
    version = Path(torch.origin).with_name("version.py").read_text()
    gpu_build = re.search(r"^(cuda|hip)\b.*= *['\"]", version, re.MULTILINE)
    driver = any(Path("/dev", node).exists() for node in ("nvidiactl", "kfd", "dxg"))
    if not (gpu_build and driver):  # Importing torch takes seconds, so rule it out first.
        return 0
    probe = subprocess.run([sys.executable, "-P", "-c", _GPU_PROBE], capture_output=True, text=True)
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise UserError(f"cannot open the GPU (--device cpu does without): {reason}")
    return int(probe.stdout.split()[-1])
