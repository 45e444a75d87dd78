"""From a checkpoint's `config.json` to a `ModelSpec`, through its family's reader."""

import msgspec

from outrider.checkpoint.families import DIALECTS, Reader
from outrider.checkpoint.families.common import Fields
from outrider.errors import UserError
from outrider.protocol.models import ModelSpec


def architecture_of(fields: Fields) -> str:
    """A config that names none is known by its `model_type`."""
    named = fields.get("architectures")
    if isinstance(named, list) and named:
        return next((name for name in named if str(name) in DIALECTS), str(named[0]))
    model_type = str(fields.get("model_type", "")).lower()
    return next((name for name, known in DIALECTS.items() if known.model_type == model_type), "")


def read_built_in(fields: Fields) -> ModelSpec:
    known = DIALECTS.get(name := architecture_of(fields))
    if known is None or fields.get("model_type") not in ("", known.model_type):
        raise UserError(
            f"unsupported architecture {name!r} (model_type {fields.get('model_type', '')!r}); "
            f"supported: {', '.join(DIALECTS)}"
        )
    return known.read(fields)


def read_spec(fields: Fields, source: str, read: Reader = read_built_in) -> ModelSpec:
    names = {
        "architectures": [architecture_of(fields)],
        "model_type": str(fields.get("model_type", "")).lower(),
    }
    try:
        return read({**fields, **names})
    except (msgspec.ValidationError, UserError) as error:
        raise UserError(f"{source}: {error}") from None
