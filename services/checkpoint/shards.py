"""Which safetensors files make up a checkpoint, and whether each is whole."""

import json
from dataclasses import dataclass
from pathlib import Path

from outrider.checkpoint.files import read_json
from outrider.errors import UserError

MAX_HEADER_BYTES = 100 << 20


@dataclass(frozen=True, slots=True)
class StoredTensor:
    shard: Path
    dtype: str
    shape: tuple[int, ...]


def shard_paths(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(n, str) for n in names.values()):
            raise UserError(f"{index} has no weight_map from tensor names to file names")
        return [folder / name for name in sorted(set(names.values()))]
    single = folder / "model.safetensors"
    return [single] if single.exists() else sorted(folder.glob("*.safetensors"))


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
        end = 8 + header_bytes + max((t["data_offsets"][1] for t in header.values()), default=0)
        tensors = {n: StoredTensor(shard, t["dtype"], tuple(t["shape"])) for n, t in header.items()}
    except OSError as error:
        raise UserError(f"cannot read {shard}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{shard} is truncated or not a safetensors file") from None
    if size < end:
        raise UserError(f"{shard} is truncated: {size:,} bytes of {end:,}; download it again")
    return tensors
