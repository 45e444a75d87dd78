"""Where "auto" and "not given" end: arguments, checkpoint and machine become `Settings`."""

import os
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

from msgspec.structs import replace

from outrider import __version__
from outrider.checkpoint import fingerprint, generation, hub
from outrider.checkpoint.files import read_json, read_optional_json, user_path, without_nulls
from outrider.checkpoint.plugins import find_plugin, read_with
from outrider.checkpoint.quantisation import read_quantisation
from outrider.checkpoint.shards import count_mtp_layers, tensor_names
from outrider.checkpoint.spec import architecture_of, read_built_in, read_spec
from outrider.config import flags
from outrider.config.arguments import Arguments
from outrider.config.disaggregation import resolve_disaggregation
from outrider.config.experts import moe_backends, resolve_placement, with_eplb_config
from outrider.config.flags import Flag
from outrider.config.hosts import launchers
from outrider.config.layouts import check_layout, requested_topology
from outrider.config.machine import Machine, inspect
from outrider.config.roles import service_fields
from outrider.config.sizing import derive_sizes, recorded_sizes
from outrider.config.speculation import draft_layers, resolve_drafter, with_speculative_config
from outrider.errors import UserError
from outrider.markup import deepseek_v32
from outrider.markup.detection import detect
from outrider.protocol.drafters import HeadSpec
from outrider.protocol.markup import ReasoningName, ToolsName
from outrider.protocol.models import DType, LayerSpec, ModelSpec, has_experts
from outrider.protocol.settings import FileDigests, KernelBackend, KvDType, Settings
from outrider.protocol.topology import Topology

PACKAGE_VARIABLE = "SGLANG_EXTERNAL_MODEL_PACKAGE"


def inspect_machine(args: Arguments) -> Machine:
    topology = requested_topology(args)
    own = launchers(args).ranks(topology.ranks)
    first = args.get(flags.BASE_GPU_ID, 0) + topology.local_rank(own.start)
    return inspect(args.get(flags.DEVICE, "auto"), first, max(1, len(own)))


def with_objects(args: Arguments) -> Arguments:
    """With vLLM's JSON flags spelt out."""
    return with_eplb_config(with_speculative_config(args))


def resolve(args: Arguments, machine: Machine) -> Settings:
    return with_files(describe(args, machine))


def describe(args: Arguments, machine: Machine) -> Settings:
    """From the small files alone, which show most mistakes before weights are downloaded."""
    if flags.MODEL_PATH not in args:
        raise UserError("no model: give a folder or hub id, as in outrider serve --model-path M")
    args = with_objects(args)
    source = args.get(flags.MODEL_PATH, "")
    revision = args.get(flags.REVISION, "main")
    backend = kernel_backend(args, machine)

    folder = hub.fetch_description(source, revision)
    configs = fingerprint.config_digests(folder)  # First, so that a load notices any later change.
    config = without_nulls(read_json(folder / "config.json") | args.get(flags.MODEL_OVERRIDES, {}))
    plugin = find_plugin(architecture_of(config), external_package(args))
    model = _read_model(folder, config, plugin)
    generation_config = read_optional_json(folder / "generation_config.json")
    obeyed = generation_config if args.get(flags.SAMPLING_DEFAULTS, "model") == "model" else {}
    dtype = _dtype(args, flags.DTYPE, model.dtype)
    kv_dtype = cast(KvDType, _dtype(args, flags.KV_CACHE_DTYPE, dtype))
    quantization = _quantization(args, model)
    small_heads = backend == "native" and dtype != "float32"  # A CPU drafts as fast as it reads.
    drafter, speculation = resolve_drafter(args, model, quantization, small_heads)
    draft_configs = (
        fingerprint.config_digests(Path(drafter.folder)) if isinstance(drafter, HeadSpec) else {}
    )
    overridden = configs | {fingerprint.CONFIG: fingerprint.config_digest(config)}

    drafting, moe = draft_layers(drafter, model), moe_backends(args, backend)
    used = [b for b, own in zip(moe, (model.layers, drafting), strict=True) if has_experts(own)]
    layers = *model.layers, *drafting
    topology = _topology(args, layers, any(each.dispatcher != "none" for each in used))
    placement, balancing = resolve_placement(args, layers, len(model.layers), topology)
    machine = machine.share(topology.node_size)
    sizes = derive_sizes(args, model, topology, machine, dtype, kv_dtype, quantization, speculation)

    tokenizer = args.get(flags.TOKENIZER_PATH, source)
    tokenizer_folder = folder if tokenizer == source else hub.fetch_tokenizer(tokenizer)
    template, tools_name, reasoning_name = _chat_format(args, tokenizer_folder, config)

    load_format = cast(Literal["safetensors", "dummy"], args.get(flags.LOAD_FORMAT, "safetensors"))
    slow = "torch" in (backend, *(each.runner for each in used))
    exact = not slow and (backend == "native" or args.get(flags.DETERMINISTIC, False))
    recorded = not slow and not args.get(flags.DISABLE_GRAPHS, False)
    return Settings(
        version=__version__,
        model_path=source,
        model_folder=str(folder),
        fingerprint=fingerprint.config_fingerprint(overridden, draft_configs),
        model_digests=FileDigests(configs=configs, weights={}),
        draft_digests=FileDigests(configs=draft_configs, weights={}),
        model=model,
        model_plugin=plugin,
        tokenizer_path=tokenizer,
        tokenizer_folder=str(tokenizer_folder),
        tokenizer_digest=fingerprint.tokenizer_digest(tokenizer_folder),
        served_model_name=args.get(flags.SERVED_MODEL_NAME, source),
        chat_template=template,
        tool_call_parser=tools_name,
        reasoning_parser=reasoning_name,
        eos_token_ids=generation.eos_token_ids(model.vocab_size, config, generation_config),
        sampling_defaults=generation.sampling_defaults(obeyed, model.vocab_size),
        load_format=load_format,
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_dtype,
        context_length=sizes.context_length,
        random_seed=args.get(flags.RANDOM_SEED, secrets.randbits(31)),
        drafter=drafter,
        speculation=speculation,
        device=machine.device,
        base_gpu_id=args.get(flags.BASE_GPU_ID, 0),
        kernel_backend=backend,
        enable_deterministic_inference=exact,
        cpu_threads=args.get(flags.CPU_THREADS, machine.cores),
        cuda_graph_bs=(
            recorded_sizes(args, machine.device, sizes.max_running_requests) if recorded else ()
        ),
        topology=topology,
        disable_custom_all_reduce=args.get(flags.DISABLE_SHARED_MEMORY, False),
        target_moe=moe[0],
        draft_moe=moe[1],
        placement=placement,
        balancing=balancing,
        disaggregation=resolve_disaggregation(args),
        memory_bytes=machine.memory_bytes,
        mem_fraction_static=sizes.mem_fraction_static,
        max_total_tokens=sizes.max_total_tokens,
        page_size=sizes.page_size,
        max_running_requests=sizes.max_running_requests,
        chunked_prefill_size=sizes.chunked_prefill_size,
        groups_sharing_limits=sizes.groups_sharing_limits,
        disable_radix_cache=args.get(flags.DISABLE_RADIX_CACHE, False),
        disable_overlap_schedule=args.get(flags.DISABLE_OVERLAP, False),
        **service_fields(args),
    )


def with_files(settings: Settings) -> Settings:
    """Downloads the weights unless they are there, and adds them to the fingerprint."""
    if settings.tokenizer_digest is None:
        raise UserError(
            f"{settings.tokenizer_path} has no tokenizer.json; "
            "--tokenizer-path can name one that has"
        )
    if settings.load_format == "dummy":
        return settings
    if isinstance(head := settings.drafter, HeadSpec):
        folder = hub.fetch_head_weights(head.path, Path(head.folder))
        weights = fingerprint.head_weight_digests(folder)
        settings = replace(
            settings,
            drafter=replace(head, folder=str(folder)),
            draft_digests=replace(settings.draft_digests, weights=weights),
            fingerprint=fingerprint.extend_fingerprint(settings.fingerprint, weights),
        )
    folder = hub.fetch_weights(settings.model_path, Path(settings.model_folder))
    weights = fingerprint.weight_digests(folder)
    return replace(
        settings,
        model_folder=str(folder),
        model_digests=replace(settings.model_digests, weights=weights),
        fingerprint=fingerprint.extend_fingerprint(settings.fingerprint, weights),
    )


def kernel_backend(args: Arguments, machine: Machine) -> KernelBackend:
    on_cpu, interprets = machine.device == "cpu", machine.triton == "interpreter"
    needs = {
        "native": {
            "needs --device cpu": on_cpu,
            "was not built: install again with a C++ compiler": machine.native_kernels,
        },
        "triton": {
            "needs the triton package": machine.triton != "missing",
            "needs a GPU, or TRITON_INTERPRET=1 to test it slowly": interprets or not on_cpu,
            "needs --device cpu while TRITON_INTERPRET is set": on_cpu or not interprets,
        },
        "torch": {
            "is not batch-invariant, so --enable-deterministic-inference is refused": (
                not args.get(flags.DETERMINISTIC, False)
            )
        },
    }
    chosen = args.get(flags.KERNEL_BACKEND, "auto")
    if chosen == "auto":
        present = machine.native_kernels if on_cpu else machine.triton != "missing"
        chosen = ("native" if on_cpu else "triton") if present else "torch"
    for need, met in needs[chosen].items():
        if not met:
            raise UserError(f"--kernel-backend {chosen} {need}")
    return cast(KernelBackend, chosen)


def _topology(args: Arguments, layers: Sequence[LayerSpec], all_to_all: bool) -> Topology:
    topology = requested_topology(args, dense=not has_experts(layers))
    if all_to_all and flags.EP_SIZE not in args:
        topology = replace(topology, ep_size=topology.tp_size)
    check_layout(args, topology, layers, args.get(flags.REDUNDANT_EXPERTS, 0), all_to_all)
    return topology


def external_package(args: Arguments) -> str:
    return args.get(flags.EXTERNAL_MODEL_PACKAGE, os.environ.get(PACKAGE_VARIABLE, "")).strip()


def _read_model(folder: Path, config: dict[str, Any], plugin: str) -> ModelSpec:
    read = partial(read_with, plugin) if plugin else read_built_in
    model = read_spec(config, str(folder / "config.json"), read)
    model = replace(model, quantisation=read_quantisation(folder, config))
    if names := tensor_names(folder):
        return replace(model, mtp_layers=count_mtp_layers(names, model))
    return model


def _quantization(args: Arguments, model: ModelSpec) -> Literal["none", "fp8", "nvfp4", "int8"]:
    stored = model.quantisation.method
    asked = args.get(flags.QUANTIZATION, stored)
    if asked == "int8" and stored == "none":
        return "int8"
    if asked != stored:
        found = "not quantised, and only int8 is made" if stored == "none" else f"{stored} already"
        raise UserError(f"--quantization {asked}: the checkpoint is {found}")
    return stored


def _dtype(args: Arguments, flag: Flag[str], automatic: DType) -> DType:
    name = args.get(flag, "auto")
    return automatic if name == "auto" else cast(DType, name)


def _chat_format(
    args: Arguments, tokenizer_folder: Path, config: Mapping[str, Any]
) -> tuple[str, ToolsName, ReasoningName]:
    template, model_type = _chat_template(args, tokenizer_folder), str(config.get("model_type"))
    tools = args.get(flags.TOOL_CALL_PARSER, "auto")
    reasoning = args.get(flags.REASONING_PARSER, "auto")
    if not template and "deepseek_v32" in (model_type, tools):
        template = deepseek_v32.TEMPLATE
    own_tools, own_reasoning = detect(template, model_type, tokenizer_folder)
    return (
        template,
        own_tools if tools == "auto" else cast(ToolsName, tools),
        own_reasoning if reasoning == "auto" else cast(ReasoningName, reasoning),
    )


def _chat_template(args: Arguments, tokenizer_folder: Path) -> str:
    given = args.get(flags.CHAT_TEMPLATE, "")
    if not given:
        return generation.checkpoint_template(tokenizer_folder)
    if "{{" in given or "{%" in given:
        return given
    if not os.path.isfile(path := user_path(given)):
        raise UserError(f"--chat-template {given!r} is neither a file nor Jinja text")
    if not (template := generation.read_template(path)):
        raise UserError(f"--chat-template {given!r} holds no template")
    return template
