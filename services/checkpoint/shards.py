"""Which safetensors files make up a checkpoint, and whether each is whole."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from outrider.checkpoint.files import read_json
from outrider.errors import UserError
from outrider.protocol.models import ModelSpec

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100 << 20


@dataclass(frozen=True, slots=True)
class StoredTensor:
    shard: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # Of its bytes in the file.
    end: int


def _read_index(folder: Path) -> dict[str, str]:
    index = folder / INDEX
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) for n in names.values()):
        raise UserError(f"{index} has no weight_map from tensor names to file names")
    return names


def shard_paths(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        return [folder / name for name in sorted(set(_read_index(folder).values()))]
    single = folder / "model.safetensors"
    return [single] if single.exists() else sorted(folder.glob("*.safetensors"))


def has_weights(folder: Path) -> bool:
    shards = shard_paths(folder)
    return bool(shards) and all(shard.exists() for shard in shards)


def tensor_names(folder: Path) -> Collection[str]:
    """From the index, which needs no weights, or else from the weights; none without either."""
    if (folder / INDEX).exists():
        return _read_index(folder).keys()
    return list_tensors(folder).keys() if has_weights(folder) else ()


def mtp_layer(name: str, model: ModelSpec) -> int | None:
    """The MTP layer that a tensor belongs to, or None for any other tensor."""
    if found := re.match(r"model\.(mtp\.)?layers\.(\d+)\.", name):
        index = int(found[2]) - (0 if found[1] else len(model.layers))
        return index if index >= 0 else None
    return None


def count_mtp_layers(names: Collection[str], model: ModelSpec) -> int:
    """Whatever the config says: conversions often drop them, and MiMo's config is silent."""
    firsts = (name for name in names if name.endswith(".eh_proj.weight"))
    return sum(mtp_layer(name, model) is not None for name in firsts)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Reads the headers only, so a broken download shows before any weight loads."""
    shards = shard_paths(folder)
    if not shards:
        raise UserError(
            f"{folder} has no safetensors weights; other formats are not read "
            "(--load-format dummy serves random weights)"
        )
    return {name: tensor for shard in shards for name, tensor in _read_header(shard).items()}


def _read_header(shard: Path) -> dict[str, StoredTensor]:
    try:
        size = shard.stat().st_size
        with shard.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > min(size - 8, MAX_HEADER_BYTES):
                raise ValueError
            header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        tensors = {name: _entry(shard, 8 + header_bytes, **t) for name, t in header.items()}
        end = max((tensor.end for tensor in tensors.values()), default=0)
    except OSError as error:
        raise UserError(f"cannot read {shard}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{shard} is truncated or not a safetensors file") from None
    if size < end:
        raise UserError(f"{shard} is truncated: {size:,} bytes of {end:,}; download it again")
    return tensors


def _entry(
    shard: Path, base: int, dtype: str, shape: list[int], data_offsets: list[int], **_: object
) -> StoredTensor:
    start, end = map(int, data_offsets)
    if not 0 <= start <= end:
        raise ValueError
    return StoredTensor(shard, str(dtype), tuple(map(int, shape)), base + start, base + end)
