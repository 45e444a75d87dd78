"""Where a model's tensors come from: a checkpoint, or a random generator."""

import math
import time
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

import structlog
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from outrider.checkpoint.shards import list_tensors
from outrider.errors import UserError

PROGRESS_INTERVAL_S = 2.0

log = structlog.get_logger()


class Weights(Protocol):
    def take(self, name: str, *shape: int) -> Tensor:
        """A tensor in the model's type. It may map the file, so keep only a copy."""

    def finish(self, unused: Collection[str]) -> None:
        """Fails if a tensor was never taken, unless its name ends in one of `unused`."""


class CheckpointWeights:
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._folder = folder
        self._dtype = dtype
        self._remaining = list_tensors(folder)
        self._total = sum(math.prod(tensor.shape) for tensor in self._remaining.values())
        self._loaded = 0
        self._reported_at = time.monotonic()

    def take(self, name: str, *shape: int) -> Tensor:
        if (stored := self._remaining.pop(name, None)) is None:
            raise UserError(f"{self._folder} lacks the tensor {name}")
        if stored.shape != shape:
            raise UserError(
                f"{name} in {stored.shard} has shape {list(stored.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if stored.dtype not in ("F32", "BF16", "F16", "F64"):
            raise UserError(f"{name} in {stored.shard} is {stored.dtype}, which is not supported")
        try:
            # Opened for each tensor, so that mapped pages do not pile up beside their copies.
            with safe_open(stored.shard, "pt") as shard:
                tensor: Tensor = shard.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise UserError(f"cannot read {name} from {stored.shard}: {error}") from None
        self._loaded += tensor.numel()
        if time.monotonic() - self._reported_at > PROGRESS_INTERVAL_S:
            self._reported_at = time.monotonic()
            log.info("Loading weights", percent=100 * self._loaded // self._total)
        return tensor.to(self._dtype)

    def finish(self, unused: Collection[str]) -> None:
        if extra := sorted(name for name in self._remaining if not name.endswith(tuple(unused))):
            raise UserError(
                f"{self._folder} has tensors that config.json does not call for: {extra[0]}"
                + (f" and {len(extra) - 1} more" if len(extra) > 1 else "")
            )


class DummyWeights:
    """The same values on every start, scaled to keep activations finite."""

    SAMPLE = 1_000_003  # Drawing every value would take minutes for a large model.

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device

    def take(self, name: str, *shape: int) -> Tensor:
        count = math.prod(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        drawn = torch.randn(min(count, self.SAMPLE), generator=generator) / math.sqrt(shape[-1])
        if name.endswith("norm.weight"):
            drawn += 1
        drawn = drawn.to(self._device, self._dtype)
        return drawn.repeat(-(-count // self.SAMPLE))[:count].view(shape)

    def finish(self, unused: Collection[str]) -> None:
        pass
