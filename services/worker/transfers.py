"""Moving a step's inputs and outputs between the host and the device, without waiting for it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]


@dataclass(frozen=True, slots=True)
class Download:
    """The arrays and the duration mean nothing until `arrived` is true."""

    arrays: list[Array]
    arrived: Callable[[], bool]
    duration_s: Callable[[], float]  # The device's time since `start_step`.


class Transfers(Protocol):
    def start_step(self) -> Callable[[Sequence[Tensor]], Download]:
        """Marks a step's start, and returns the function that ends it by fetching its outputs."""

    def upload(self, array: Array) -> Tensor: ...

    def upload_into(self, tensor: Tensor, array: Array) -> None: ...


class HostTransfers:
    """A CPU step has ended by the time that it has been launched."""

    def start_step(self) -> Callable[[Sequence[Tensor]], Download]:
        started = time.perf_counter()

        def download(tensors: Sequence[Tensor]) -> Download:
            duration = time.perf_counter() - started
            return Download([t.numpy() for t in tensors], lambda: True, lambda: duration)

        return download

    def upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array.copy())

    def upload_into(self, tensor: Tensor, array: Array) -> None:
        tensor.numpy()[:] = array


class CudaTransfers:
    """Through pinned buffers, which torch reuses only once their copies have run."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def start_step(self) -> Callable[[Sequence[Tensor]], Download]:
        start = _mark()

        def download(tensors: Sequence[Tensor]) -> Download:
            copies = [_pinned_like(t).copy_(t, non_blocking=True) for t in tensors]
            end = _mark()
            arrays = [copy.numpy() for copy in copies]
            return Download(arrays, end.query, lambda: start.elapsed_time(end) / 1000)

        return download

    def upload(self, array: Array) -> Tensor:
        return _pinned(array).to(self._device, non_blocking=True)

    def upload_into(self, tensor: Tensor, array: Array) -> None:
        tensor.copy_(_pinned(array), non_blocking=True)


def _mark() -> Any:
    event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def _pinned(array: Array) -> Tensor:
    return torch.from_numpy(array.copy()).pin_memory()


def transfers_for(device: torch.device) -> Transfers:
    return HostTransfers() if device.type == "cpu" else CudaTransfers(device)
