"""From the speculative flags, in SGLang's spelling or vLLM's, to a drafter and its lengths."""

from collections.abc import Iterator
from typing import Any

from outrider.checkpoint.files import user_path
from outrider.checkpoint.heads import read_head
from outrider.config import flags
from outrider.config.arguments import Arguments
from outrider.config.flags import Flag
from outrider.errors import UserError
from outrider.protocol.drafters import (
    LONGEST_MATCH,
    DrafterSpec,
    HeadSpec,
    MtpSpec,
    NgramSpec,
    NoDrafter,
    Speculation,
)
from outrider.protocol.models import LayerSpec, ModelSpec

USUAL_STEPS, USUAL_NGRAM_STEPS = 3, 7

_NGRAM_FLAGS = flags.NGRAM_SHORTEST, flags.NGRAM_LONGEST


def resolve_drafter(
    args: Arguments, model: ModelSpec, quantization: str, small_heads: bool
) -> tuple[DrafterSpec, Speculation]:
    """With `small_heads`, a head is int8 unless a flag says otherwise."""
    path = _head_path(args)
    algorithm = args.get(flags.SPECULATIVE_ALGORITHM, "EAGLE" if path else _implied(args))
    if algorithm == "NONE":
        _refuse(args, flags.SECTIONS["Speculation"][1:], "needs --speculative-algorithm")
        return NoDrafter(), Speculation.off()
    if (branches := args[flags.SPECULATIVE_TOPK]) > 1:
        raise UserError(
            f"--speculative-eagle-topk {branches}: drafts are chains and not trees, so only 1 is "
            "supported; --speculative-num-draft-tokens is then the steps plus 1"
        )
    adaptive = not args[flags.DISABLE_ADAPTIVE]
    if algorithm == "NGRAM":
        return _ngram(args), Speculation((0,) * _steps(args, USUAL_NGRAM_STEPS), 0, adaptive)

    _refuse(args, _NGRAM_FLAGS, "needs --speculative-algorithm NGRAM")
    usual = "int8" if path and small_heads else quantization
    int8 = args.get(flags.DRAFT_QUANTIZATION, usual) == "int8"
    if path or (model.mtp and model.mtp.chained):
        _refuse(args, (flags.MULTI_LAYER,), "needs an MTP layer for each position, as MiMo has")
    chain = Speculation((1,) * _steps(args, USUAL_STEPS), 1, adaptive)
    if path:
        head = read_head(path, args[flags.DRAFT_REVISION], model, int8)
        if algorithm == "EAGLE3" and _kind(head) != algorithm:
            raise UserError(f"--speculative-algorithm EAGLE3: {path} is not an EAGLE-3 head")
        return head, chain
    if algorithm == "EAGLE3":
        raise UserError("--speculative-algorithm EAGLE3 needs --speculative-draft-model-path")
    _refuse(args, (flags.DRAFT_REVISION,), "needs --speculative-draft-model-path")
    if not (model.mtp and model.mtp_layers):
        raise UserError(
            f"--speculative-algorithm {algorithm}: the checkpoint has no MTP layers; give a head "
            "with --speculative-draft-model-path (outrider train-draft makes one), or use NGRAM"
        )
    if model.mtp.chained:
        return MtpSpec(1, int8), chain
    if (steps := _steps(args, model.mtp_layers)) > model.mtp_layers:
        raise UserError(
            f"{steps} speculative steps are too many: the checkpoint has an MTP layer for each "
            f"of {model.mtp_layers}"
        )
    return MtpSpec(steps, int8), Speculation(tuple(range(1, steps + 1)), steps, adaptive)


def speculation_notices(args: Arguments, drafter: DrafterSpec) -> Iterator[str]:
    asked = args.get(flags.SPECULATIVE_ALGORITHM, _kind(drafter))
    if isinstance(drafter, HeadSpec) and asked != _kind(drafter):
        yield f"--speculative-algorithm {asked} becomes {_kind(drafter)}, which the draft is."
    if flags.MULTI_LAYER in args:
        yield f"{flags.MULTI_LAYER.name} changes nothing: these MTP layers are always used so."
    if isinstance(drafter, MtpSpec) and flags.DRAFT_PATH in args:
        yield f"{flags.DRAFT_PATH.name} is the model itself, so its MTP layers draft."


def _kind(drafter: DrafterSpec) -> str:
    return str(drafter.__struct_config__.tag)


def _implied(args: Arguments) -> str:
    """vLLM takes a config without a method or a model to mean the MTP layers."""
    return "NEXTN" if args[flags.SPECULATIVE_CONFIG] else "NONE"


def draft_layers(drafter: DrafterSpec, model: ModelSpec) -> tuple[LayerSpec, ...]:
    if isinstance(drafter, MtpSpec) and model.mtp:
        return (model.mtp.layer,) * drafter.layers
    return drafter.model.layers if isinstance(drafter, HeadSpec) else ()


def _head_path(args: Arguments) -> str:
    """Empty if there is none, or if it is the model again."""
    path, model = args.get(flags.DRAFT_PATH, ""), args.get(flags.MODEL_PATH, "")
    return "" if path and user_path(path).resolve() == user_path(model).resolve() else path


def _steps(args: Arguments, usual: int) -> int:
    steps = args.get(flags.SPECULATIVE_STEPS, args.get(flags.SPECULATIVE_TOKENS, usual + 1) - 1)
    if (tokens := args.get(flags.SPECULATIVE_TOKENS, steps + 1)) != steps + 1:
        raise UserError(
            f"--speculative-num-draft-tokens {tokens} contradicts {steps} speculative steps: "
            f"a chain of them verifies {steps + 1} tokens"
        )
    return steps


def _ngram(args: Arguments) -> NgramSpec:
    unused = flags.DRAFT_PATH, flags.DRAFT_REVISION, flags.DRAFT_QUANTIZATION, flags.MULTI_LAYER
    _refuse(args, unused, "contradicts NGRAM, which has no weights")
    shortest = args[flags.NGRAM_SHORTEST]
    longest = args.get(flags.NGRAM_LONGEST, max(shortest, LONGEST_MATCH))
    if shortest > longest:
        raise UserError(f"{flags.NGRAM_SHORTEST.name} {shortest} is above the largest, {longest}")
    return NgramSpec(shortest, longest)


def _refuse(args: Arguments, some: tuple[Flag[Any], ...], reason: str) -> None:
    for flag in some:
        if args.given.get(flag.name):
            raise UserError(f"{flag.name} {reason}")
