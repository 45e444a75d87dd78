"""Moving a step's inputs and outputs between the host and the device, without waiting for it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]


class Mark(Protocol):
    """A point in the device's work, with the methods of a CUDA event."""

    def query(self) -> bool:
        """Whether the device has reached it."""

    def synchronize(self) -> None:
        """Waits until it has."""

    def elapsed_time(self, end_event: Self) -> float:
        """In milliseconds, once both are reached."""


class Transfers(Protocol):
    def mark(self) -> Mark: ...

    def download(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Copies, which mean nothing until a later mark is reached."""

    def upload(self, array: Array) -> Tensor: ...

    def upload_into(self, tensor: Tensor, array: Array) -> None: ...

    def move_down(self, tensor: Tensor) -> Array:
        """As `download`, of a tensor that nothing else uses, so a CPU needs no copy."""

    def move_up(self, array: Array) -> Tensor: ...

    def pick(self, tensor: Tensor, *indices: Array) -> Array:
        """As `download`, of tensor[indices]."""


@dataclass(frozen=True, slots=True)
class _Moment:
    seconds: float

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "_Moment") -> float:
        return 1000 * (end_event.seconds - self.seconds)


class HostTransfers:
    """A CPU step has ended by the time that it has been launched."""

    def mark(self) -> Mark:
        return _Moment(time.perf_counter())

    def download(self, tensors: Sequence[Tensor]) -> list[Array]:
        return [tensor.numpy().copy() for tensor in tensors]

    def upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array.copy())

    def upload_into(self, tensor: Tensor, array: Array) -> None:
        tensor.numpy()[:] = array

    def move_down(self, tensor: Tensor) -> Array:
        return tensor.numpy()

    def move_up(self, array: Array) -> Tensor:
        return torch.from_numpy(array)

    def pick(self, tensor: Tensor, *indices: Array) -> Array:
        picked: Array = tensor.numpy()[indices]
        return picked


class CudaTransfers:
    """Through pinned buffers, which torch reuses only once their copies have run."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Mark:
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        mark: Mark = event
        return mark

    def download(self, tensors: Sequence[Tensor]) -> list[Array]:
        return [_pinned_like(t).copy_(t, non_blocking=True).numpy() for t in tensors]

    def upload(self, array: Array) -> Tensor:
        return _pinned(array).to(self._device, non_blocking=True)

    def upload_into(self, tensor: Tensor, array: Array) -> None:
        tensor.copy_(_pinned(array), non_blocking=True)

    def move_down(self, tensor: Tensor) -> Array:
        return self.download([tensor])[0]

    def move_up(self, array: Array) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self._device, non_blocking=True)

    def pick(self, tensor: Tensor, *indices: Array) -> Array:
        return self.move_down(tensor[tuple(map(self.upload, indices))])


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def _pinned(array: Array) -> Tensor:
    return torch.from_numpy(array.copy()).pin_memory()


def transfers_for(device: torch.device) -> Transfers:
    return HostTransfers() if device.type == "cpu" else CudaTransfers(device)
