"""A platform that compiles each launch for a GPU that is not here, and runs nothing.

Launches take Triton's ordinary path, so each kernel is specialised exactly as it would be there.
Triton remembers its target, so a process can have only one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import triton
from triton.backends.compiler import GPUTarget

from outrider.config.machine import Machine
from outrider.worker.kernels.interface import Recording
from outrider.worker.kernels.triton.platforms import Grid
from outrider.worker.kernels.triton.tiles import Hardware

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Target:
    backend: str
    architecture: int | str
    hardware: Hardware


TARGETS: Mapping[str, Target] = {
    "sm_90": Target("cuda", 90, Hardware(132, 227 << 10, 32)),  # H100
    "sm_100": Target("cuda", 100, Hardware(148, 227 << 10, 32)),  # B200
    "gfx942": Target("hip", "gfx942", Hardware(304, 64 << 10, 64)),  # MI300X
    "sm_80": Target("cuda", 80, Hardware(108, 163 << 10, 32)),  # A100
    "sm_89": Target("cuda", 89, Hardware(128, 99 << 10, 32)),  # RTX 4090
}
MACHINE = Machine("cuda", 80 << 30, cores=1, native_kernels=False, triton="compiler")


@dataclass(frozen=True, slots=True)
class _Driver:
    """The part of Triton's driver that compiling asks."""

    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _device: int) -> int:
        return 0


class Offline:
    def __init__(self, name: str) -> None:
        target = TARGETS[name]
        self.name = name
        self.device = torch.device("meta")
        self.hardware = target.hardware
        self.compiled: dict[str, Any] = {}  # By Triton's hash, in order of first use.
        described = GPUTarget(target.backend, target.architecture, target.hardware.warp_size)
        triton.runtime.driver.set_active(_Driver(described))

    def launch(self, kernel: Any, grid: Grid, *arguments: object, **options: object) -> None:
        assert all(size < 65536 for size in grid[1:]), f"{kernel} has the grid {grid}"
        binary = kernel.warmup(*arguments, grid=grid, **options)
        self.compiled[binary.hash] = binary

    def call(self, operation: Callable[[], object]) -> None:
        operation()

    def record(self, step: Callable[[], T]) -> Recording[T]:
        return Recording(lambda: None, step())
