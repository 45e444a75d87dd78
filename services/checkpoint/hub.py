"""From a folder or a hub id to a local folder."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import structlog

from outrider.checkpoint.shards import shard_paths
from outrider.errors import UserError

CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")

log = structlog.get_logger()


def fetch_description(source: str, revision: str) -> Path:
    """The small files, which show whether the weights are worth downloading."""
    return _fetch(source, revision, CONFIG_FILES + TOKENIZER_FILES, _holds("config.json"))


def fetch_tokenizer(source: str, revision: str) -> Path:
    return _fetch(source, revision, TOKENIZER_FILES, _holds("tokenizer.json"))


def fetch_weights(source: str, revision: str) -> Path:
    def complete(folder: Path) -> bool:
        shards = shard_paths(folder)
        return bool(shards) and all(shard.exists() for shard in shards)

    return _fetch(source, revision, CONFIG_FILES + TOKENIZER_FILES + WEIGHT_FILES, complete)


def _holds(name: str) -> Callable[[Path], bool]:
    return lambda folder: (folder / name).exists()


def _fetch(
    source: str, revision: str, patterns: Sequence[str], complete: Callable[[Path], bool]
) -> Path:
    local = Path(source).expanduser()
    if local.is_dir():
        return local.resolve()
    if local.exists():
        raise UserError(f"{source} is a file; give the folder that holds config.json")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise UserError(f"the folder {source} does not exist")

    # A complete copy is used without asking the hub: that keeps starts quick, and possible offline.
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{source.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    if complete(cached := repository / "snapshots" / commit):
        return cached

    from huggingface_hub import snapshot_download

    log.info("Downloading", model=source, files=" ".join(patterns))
    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub client raises its own, OS and HTTP library errors.
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"{source} is not a folder, and downloading it from the model hub failed: {reason}"
        ) from None
