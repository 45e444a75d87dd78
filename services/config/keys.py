"""The cluster's key: given, read from a file, or made there."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import structlog

from outrider.checkpoint.files import own_cache, read_text, user_path
from outrider.config import flags
from outrider.config.arguments import Arguments
from outrider.errors import UserError

SHORTEST_KEY = 16
MAKING_A_KEY = (
    "make one with `openssl rand -hex 32`, and give it to every host as --cluster-key or "
    "OUTRIDER_CLUSTER_KEY; or name a file that they share with --cluster-key-file"
)

log = structlog.get_logger()


def cluster_key(args: Arguments) -> str:
    """Empty if there is none."""
    key = args.get(flags.CLUSTER_KEY, "")
    if flags.CLUSTER_KEY_FILE in args:
        if key:
            raise UserError("give either --cluster-key or --cluster-key-file")
        return key_in(user_path(args.get(flags.CLUSTER_KEY_FILE, "")))
    if 0 < len(key) < SHORTEST_KEY:
        raise UserError(f"the cluster key has under {SHORTEST_KEY} characters: {MAKING_A_KEY}")
    return key


def own_key() -> str:
    """For one user's services on one host."""
    return key_in(own_cache() / "cluster-key")


def key_in(path: Path) -> str:
    if not os.path.exists(path):
        _make(path)
    if len(key := read_text(path).strip()) < SHORTEST_KEY:
        raise UserError(f"the key in {path} has under {SHORTEST_KEY} characters")
    return key


def _make(path: Path) -> None:
    """Whole or not at all, since several services may try at once. Only its owner can read it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(secrets.token_hex(32), file=draft, flush=True)
            os.link(draft.name, path)
            log.info("Made a cluster key", path=str(path))
    except OSError as error:
        raise UserError(f"cannot make a cluster key in {path}: {error.strerror}") from None
