"""What a checkpoint says about generating: its chat template, stop tokens and sampling."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from outrider.checkpoint.files import read_json, read_optional_json, read_text
from outrider.errors import UserError
from outrider.protocol.base import Count
from outrider.protocol.settings import SamplingDefaults


class _Generation(msgspec.Struct):
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0


def sampling_defaults(generation: dict[str, Any], vocab_size: int) -> SamplingDefaults:
    try:
        given = msgspec.convert(generation, _Generation, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"generation_config.json: {error}") from None
    top_k = given.top_k if given.top_k > 0 else vocab_size
    return SamplingDefaults(
        given.temperature, top_k, given.top_p, given.min_p, given.repetition_penalty
    )


def eos_token_ids(vocab_size: int, *configs: dict[str, Any]) -> tuple[int, ...]:
    found: set[int] = set()
    for config in configs:
        try:
            ids = msgspec.convert(config.get("eos_token_id", []), Count | list[Count], strict=False)
        except msgspec.ValidationError as error:
            raise UserError(f"the checkpoint's eos_token_id is wrong: {error}") from None
        found.update(ids if isinstance(ids, list) else [ids])
    return tuple(sorted(token for token in found if token < vocab_size))


def special_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which chat templates refer to."""
    fields = read_optional_json(folder / "special_tokens_map.json")
    fields |= read_optional_json(folder / "tokenizer_config.json")
    contents = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in fields.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in contents.items() if isinstance(text, str)}


def checkpoint_template(folder: Path) -> str:
    """The chat template's source, or "" if the checkpoint has none."""
    for name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"):
        if (folder / name).exists() and (template := read_template(folder / name)):
            return template
    return ""


def read_template(path: Path) -> str:
    if path.suffix.lower() != ".json":
        return read_text(path)
    template = read_json(path).get("chat_template", "")
    if isinstance(template, list):
        named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
        template = named.get("default")
    if not isinstance(template, str):
        raise UserError(f"{path}: chat_template must be text, or a list with one named 'default'")
    return template
