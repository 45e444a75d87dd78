"""A recording's file: MessagePack values, end to end. docs/recovery.md describes them."""

import pickle  # noqa: TID251  (only of this process's own snapshots)
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgpack

from outrider import __version__
from outrider.errors import UserError
from outrider.protocol.requests import Submit
from outrider.scheduler.core import Core
from outrider.scheduler.events import Arrival
from outrider.scheduler.recording.censors import Everything, OnlyHashes
from outrider.scheduler.recording.graphs import Builder, Flattener
from outrider.scheduler.recording.recorder import Entry, Recorder

FORMAT, VERSION = "outrider flight recording", 1


@dataclass(frozen=True, slots=True)
class Excerpt:
    """All that a recorder holds now. Another thread may write it out, while the core goes on."""

    snapshot: bytes
    hashes: dict[int, list[bytes]]
    entries: list[Entry]

    @staticmethod
    def of(recorder: Recorder) -> "Excerpt":
        stretches = recorder.stretches
        hashes = {key: h.hashes.copy() for each in stretches for key, h in each.hashes.items()}
        return Excerpt(stretches[0].snapshot, hashes, [e for s in stretches for e in s.entries])


@dataclass(frozen=True, slots=True)
class Recording:
    header: dict[str, Any]
    core: Core
    hashes: dict[int, list[bytes]]  # By key: of all that each request came to hold.
    entries: list[Entry]


def write(file: IO[bytes], excerpt: Excerpt, reason: str, settings: object, prompts: bool) -> None:
    core: Core = pickle.loads(excerpt.snapshot)
    submits = [request.submit for group in core.groups for request in group.requests]
    submits += [entry.submit for entry in excerpt.entries if isinstance(entry, Arrival)]
    stop_ids = {token for submit in submits for token in submit.rules.stop_token_ids}
    flattener = Flattener(Everything() if prompts else OnlyHashes(stop_ids))
    header = {"format": FORMAT, "version": VERSION, "release": __version__, "time": time.time()}
    header |= {"reason": reason, "prompts": prompts, "entries": len(excerpt.entries)}
    file.write(msgpack.packb(header | {"settings": settings}))
    for value in core, excerpt.hashes, *map(_as_it_arrived, excerpt.entries):
        file.write(msgpack.packb(flattener.flatten(value)))


def _as_it_arrived(entry: Entry) -> object:
    """An arrival's hashes have grown since."""
    return entry.submit if isinstance(entry, Arrival) else entry


def read(path: Path) -> Recording:
    try:
        with path.open("rb") as file:
            return _read(path, msgpack.Unpacker(file, strict_map_key=False, max_buffer_size=0))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UserError:
        raise
    except Exception as error:  # Damage can show in any way.
        raise UserError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def _read(path: Path, values: Iterator[Any]) -> Recording:
    header = next(values, None)
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise UserError(f"{path} is not a flight recording")
    if header["version"] != VERSION:
        raise UserError(f"{path} has version {header['version']}, and this release reads {VERSION}")
    built = list(map(Builder().build, values))
    if len(built) != 2 + header["entries"]:
        raise UserError(f"{path} is cut short")
    core, hashes, *flat = built
    entries = [Arrival.of(e, core.limits) if isinstance(e, Submit) else e for e in flat]
    return Recording(header, core, hashes, entries)
