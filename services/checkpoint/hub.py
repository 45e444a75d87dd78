"""From a folder or a hub id to a local folder."""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import structlog

from outrider.checkpoint.files import user_path
from outrider.checkpoint.shards import INDEX, has_weights
from outrider.errors import UserError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    INDEX,
    *TOKENIZER_FILES,
)
WEIGHT_FILES = ("model*.safetensors", INDEX)
TORCH_FILE = "pytorch_model.bin"  # Many draft heads are published only so.
ANSWER_TIMEOUT_S = 5

log = structlog.get_logger()


def is_folder(source: str) -> bool:
    return os.path.isdir(user_path(source))


def fetch_description(source: str, revision: str) -> Path:
    """The small files, which show whether the weights are worth downloading."""
    return _fetch(source, revision, SMALL_FILES, _is_whole)


def fetch_weights(source: str, description: Path) -> Path:
    """Of the same commit, which a folder in the hub's cache is named after."""
    return _fetch(source, description.name, WEIGHT_FILES, has_weights)


def fetch_model(source: str) -> Path:
    return fetch_weights(source, fetch_description(source, "main"))


def fetch_head_description(source: str, revision: str) -> Path:
    def is_whole(folder: Path) -> bool:
        return (folder / "config.json").exists() and has_head_weights(folder)

    return _fetch(source, revision, ("config.json", "hf_quant_config.json", INDEX), is_whole)


def fetch_head_weights(source: str, description: Path) -> Path:
    for patterns in (WEIGHT_FILES, (TORCH_FILE,)):
        if has_head_weights(folder := _fetch(source, description.name, patterns, has_head_weights)):
            return folder
    raise UserError(f"the draft {source} has neither safetensors weights nor {TORCH_FILE}")


def has_head_weights(folder: Path) -> bool:
    return has_weights(folder) or (folder / TORCH_FILE).exists()


def fetch_tokenizer(source: str, revision: str = "main") -> Path:
    return _fetch(source, revision, TOKENIZER_FILES, _is_whole)


def _is_whole(folder: Path) -> bool:
    """Most small files are optional, but they are downloaded before the weights."""
    needed = "config.json", "tokenizer.json", "tokenizer_config.json"
    return all((folder / name).exists() for name in needed) and has_weights(folder)


def _listed(repository: Path, commit: str, names: Sequence[str]) -> list[str]:
    """Returns those of the names that the commit has, if the hub's client has kept its list."""
    try:
        files = json.loads((repository / "trees" / f"{commit}.json").read_bytes())["files"]
        return [name for name in names if name in files]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _fetch(
    source: str, revision: str, patterns: Sequence[str], complete: Callable[[Path], bool]
) -> Path:
    if is_folder(source):
        return user_path(source).resolve()
    if os.path.exists(user_path(source)):
        raise UserError(f"{source} is a file; give the folder that holds config.json")
    if not re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", source):
        raise UserError(f"the folder {source} does not exist")

    # A complete copy is used without asking the hub: that keeps starts quick, and possible offline.
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{source.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if os.path.isfile(reference) else revision
    cached = repository / "snapshots" / commit
    missing = [
        name for name in _listed(repository, commit, patterns) if not (cached / name).exists()
    ]
    if os.path.isdir(cached) and complete(cached) and not missing:
        return cached

    from huggingface_hub import hf_hub_download, model_info, snapshot_download

    try:
        # Asked first, since a download would wait for a silent hub for ever.
        about = model_info(source, revision=revision, timeout=ANSWER_TIMEOUT_S)
        log.info("Downloading", model=source, files=" ".join(patterns))
        # A mirror may describe a newer commit than it holds, so one file's commit decides.
        if patterns[0] in (file.rfilename for file in about.siblings or []):
            revision = Path(hf_hub_download(source, patterns[0], revision=revision)).parent.name
        return Path(snapshot_download(source, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub client raises its own, OS and HTTP library errors.
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        if missing:  # Such as the stop tokens or the chat template: answers would differ.
            raise UserError(
                f"the copy of {source} in {cached} lacks {', '.join(missing)}, "
                f"and downloading from the model hub failed: {reason}"
            ) from None
        if os.path.exists(cached / patterns[0]):
            log.warning("The model hub failed, so the copy in its cache is used", reason=reason)
            return cached
        raise UserError(
            f"{source} is not a folder, and downloading it from the model hub failed: {reason}"
        ) from None
