"""Checkpoints without weights, to be served with `--load-format dummy`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Config = dict[str, Any]

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _config(model_type: str, *sizes: int, **others: object) -> Config:
    names = (
        "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
        "num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings",
    )  # fmt: skip
    fields = dict(zip(names, sizes, strict=True))
    return {"model_type": model_type, "dtype": "bfloat16", **fields, **others}


# The three share their sizes, so that a GPU compiles most kernels once.
TINY: Mapping[str, Config] = {
    family: _config(family, 2, 128, 192, 4, 2, 64, 512, 1024)
    for family in ("llama", "qwen2", "qwen3")
}
# The sizes of published models.
REAL: Mapping[str, Config] = {
    "Qwen3-8B": _config("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960),
    "Qwen2.5-7B": _config("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 32768),
    "Llama-3.1-70B": _config("llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072),
    "SmolLM2-135M": _config(
        "llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, tie_word_embeddings=True
    ),
}


def write_description(folder: Path, config: Config) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder: Path) -> None:
    """One token for each byte, after the special ones."""
    pieces = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": _CHAT_TEMPLATE, "eos_token": _SPECIAL_TOKENS[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
