"""The contents of a tokenizer's files, read once so that later changes on disk cannot matter."""

from pathlib import Path

from msgspec import Struct

from outrider.checkpoint.files import read_optional_json, read_text
from outrider.checkpoint.fingerprint import TOKENIZER, tokenizer_digest
from outrider.checkpoint.generation import special_tokens
from outrider.checkpoint.verification import CheckpointChanged
from outrider.protocol.settings import Settings


class TokenizerFiles(Struct, frozen=True):
    path: str  # Of `tokenizer.json`, as are the next two.
    source: bytes  # In UTF-8.
    digest: str | None
    add_bos_token: bool
    special_tokens: dict[str, str]

    @staticmethod
    def read(folder: Path) -> "TokenizerFiles":
        config = read_optional_json(folder / "tokenizer_config.json")
        return TokenizerFiles(
            path=str(folder / TOKENIZER),
            source=read_text(folder / TOKENIZER).encode(),
            digest=tokenizer_digest(folder),
            add_bos_token=config.get("add_bos_token") is True,
            special_tokens=special_tokens(folder),
        )

    def verify(self, settings: Settings) -> None:
        """Raises `CheckpointChanged` unless the settings were resolved from this tokenizer."""
        if self.digest != settings.tokenizer_digest:
            raise CheckpointChanged(f"{self.path} has changed since the start")

    def __repr__(self) -> str:
        return f"TokenizerFiles({self.path!r})"
