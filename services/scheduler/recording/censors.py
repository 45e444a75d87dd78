"""What a recording shows of users' tokens and text."""

import itertools
import secrets
from collections.abc import Collection
from hashlib import blake2b

import numpy as np

from outrider.scheduler.recording.graphs import Array

_TOKENS = "prompt", "tokens", "top_ids"
_SCORES = "logprobs", "top_logprobs"


class Everything:
    def text(self, field: str, value: str) -> str:
        return value

    def digest(self, value: bytes) -> bytes:
        return value

    def array(self, field: str, value: Array) -> Array:
        return value


class OnlyHashes:
    """Equal things stay equal, and stop tokens still stop, which is all that the core looks at.

    The key is forgotten, or a short page's tokens could be guessed from its hash.
    """

    def __init__(self, stop_ids: Collection[int]) -> None:
        self._key = secrets.token_bytes(16)
        self._stop_ids = list(stop_ids)
        self._filler = next(token for token in itertools.count() if token not in stop_ids)

    def text(self, field: str, value: str) -> str:
        if field == "message":  # A worker's, about a row. A grammar's details may quote the output.
            return value.partition(":")[0]
        return (
            value
            if field in ("rid", "cause")
            else self.digest(value.encode(errors="replace")).hex()
        )

    def digest(self, value: bytes) -> bytes:
        return value and blake2b(value, digest_size=16, key=self._key).digest()

    def array(self, field: str, value: Array) -> Array:
        if field == "token_ids":
            return np.where(np.isin(value, self._stop_ids), value, self._filler).astype(value.dtype)
        if field in _TOKENS or field in _SCORES:
            return np.full_like(value, self._filler if field in _TOKENS else 0)
        return value
