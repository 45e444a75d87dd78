"""From the flags about experts to each model's back ends, the first placement and its upkeep."""

import importlib.metadata
from collections.abc import Iterator, Sequence
from typing import Any

from outrider.balancing import placing
from outrider.balancing.files import Expected, Saved, read_saved
from outrider.config import flags, values
from outrider.config.arguments import Arguments
from outrider.config.flag import Flag, OptionalFlag
from outrider.errors import UserError
from outrider.protocol.base import Int32
from outrider.protocol.models import ExpertsSpec, LayerSpec
from outrider.protocol.settings import Balancing, KernelBackend, MoeBackends, Placement, Settings
from outrider.protocol.topology import Topology

DISPATCHER_ENTRY_POINTS = "outrider.dispatchers"
VENDOR_DISPATCHERS = "deepep", "mori", "mooncake", "ascend_fuseep", "nixl", "flashinfer", "pplx"
_BUILT_IN = "none", "all_to_all"
_DISPATCHER_ALIASES = {
    **dict.fromkeys(("auto", "naive", "allgather_reducescatter"), "none"),
    **dict.fromkeys(("deepep_high_throughput", "deepep_low_latency"), "deepep"),
}
_IN_ORDER = "trivial", "linear"


def moe_backends(args: Arguments, kernels: KernelBackend) -> tuple[MoeBackends, MoeBackends]:
    """The target's, and the draft's."""

    def runner(flag: OptionalFlag[str], usual: KernelBackend) -> KernelBackend:
        if flag not in args:
            return usual
        if args[flag] != "torch":
            return kernels
        if args[flags.DETERMINISTIC]:
            raise UserError(f"{flag.name} torch contradicts --enable-deterministic-inference")
        return "torch"

    target = MoeBackends(
        _dispatcher(flags.DISPATCHER.name, args[flags.DISPATCHER]),
        runner(flags.MOE_RUNNER, kernels),
    )
    dispatcher = _dispatcher(
        flags.DRAFT_DISPATCHER.name, args.get(flags.DRAFT_DISPATCHER, target.dispatcher)
    )
    return target, MoeBackends(dispatcher, runner(flags.DRAFT_MOE_RUNNER, target.runner))


def resolve_placement(
    args: Arguments, layers: Sequence[LayerSpec], depth: int, topology: Topology
) -> tuple[Placement, Balancing]:
    """`layers` are the target's, of which there are `depth`, and then the draft's."""
    specs = {i: layer.mlp for i, layer in enumerate(layers) if isinstance(layer.mlp, ExpertsSpec)}
    sets, spare = topology.ep_size, args[flags.REDUNDANT_EXPERTS]
    source, enabled = args[flags.EXPERT_LOCATION], args[flags.EPLB]
    strategy, steps = source.strip().lower(), args[flags.EPLB_STEPS]
    wishes = {
        flags.EPLB.name: enabled,
        flags.REDUNDANT_EXPERTS.name: spare > 0,
        flags.EXPERT_LOCATION.name: strategy not in _IN_ORDER,
    }
    for name, wished in wishes.items():
        if wished and sets == 1:
            raise UserError(f"{name} needs experts on several ranks: give --ep-size")
    static = args[flags.EXPERT_DISPATCH] == "static"
    if not specs or (sets == 1 and flags.RECORD_EXPERTS not in args):
        return Placement((), 0, (), static), Balancing(False, steps, 1, 1)
    first, *others = specs.values()
    if any(spec.count != first.count for spec in others):
        raise UserError("experts can be placed only if every layer has equally many")
    rules = Balancing(enabled, steps, *_hierarchy(args, topology, first.routing.groups))
    expected = Expected(depth, tuple(specs), first.count, first.count + spare)
    saved = (
        Saved({}, {}) if strategy in (*_IN_ORDER, "round_robin") else read_saved(source, expected)
    )

    def slots(layer: int) -> Int32:
        if layer in saved.loads:
            return placing.balanced(saved.loads[layer], expected.slots, sets, rules)
        if strategy == "round_robin":
            return placing.round_robin(first.count, expected.slots, sets)
        return saved.maps.get(layer, placing.in_order(first.count, expected.slots))

    rows = tuple(tuple(slots(layer).tolist()) for layer in specs)
    return Placement(tuple(specs), first.count, rows, static), rules


def expert_notices(args: Arguments, settings: Settings, sparse: tuple[bool, bool]) -> Iterator[str]:
    """`sparse` says whether the target has experts, and whether the draft has."""
    topology = settings.topology
    models: tuple[tuple[str, Flag[Any], Flag[Any], MoeBackends], ...] = (
        ("the model", flags.DISPATCHER, flags.MOE_RUNNER, settings.target_moe),
        ("the draft", flags.DRAFT_DISPATCHER, flags.DRAFT_MOE_RUNNER, settings.draft_moe),
    )
    for (model, dispatcher, runner, chosen), has_experts in zip(models, sparse, strict=True):
        for flag in (flag for flag in (dispatcher, runner) if flag in args):
            asked = args[flag]
            if not has_experts:
                yield f"{flag.name} changes nothing: {model} has no experts."
            elif flag is runner and asked not in ("auto", chosen.runner):
                yield f"{flag.name} {asked} becomes the built-in {chosen.runner} kernels."
            elif flag is runner and asked == "torch" != settings.kernel_backend:
                yield f"{flag.name} torch: no step is recorded, and answers vary with the batch."
            elif flag is dispatcher and topology.tp_size == 1:
                yield f"{flag.name} changes nothing: every expert is on the one rank."
            elif flag is dispatcher and asked != chosen.dispatcher:
                missing = ", since no plug-in supplies it" * (chosen.dispatcher == "all_to_all")
                yield f"{flag.name} {asked} becomes {chosen.dispatcher}{missing}."
    if topology.ep_size > 1 and not (flags.EP_SIZE in args or flags.EXPERT_PARALLEL in args):
        yield f"--ep-size becomes {topology.ep_size}, as an all-to-all dispatcher needs."
    if args[flags.EXPERT_PARALLEL] and topology.tp_size == 1:
        reason = " without --tp-size or --dp-size" if any(sparse) else ": the model has no experts"
        yield f"{flags.EXPERT_PARALLEL.name} changes nothing{reason}."
    placing_flags = flags.REDUNDANT_EXPERTS, flags.EXPERT_LOCATION, flags.EXPERT_DISPATCH
    for unused in (*placing_flags, flags.EPLB_ALGORITHM):
        if unused in args and topology.ep_size == 1:
            yield f"{unused.name} changes nothing without --ep-size."
    if flags.EPLB_STEPS in args and not settings.balancing.enabled:
        yield f"{flags.EPLB_STEPS.name} changes nothing without --enable-eplb."
    if flags.RECORD_EXPERTS in args and not any(sparse):
        yield f"{flags.RECORD_EXPERTS.name} changes nothing: the model has no experts."
    if "hier" in args[flags.EPLB_ALGORITHM] and settings.balancing.nodes == 1:
        yield (
            "--eplb-algorithm deepseek_hierarchical becomes deepseek: it needs a replica on "
            "several hosts, among which the router's groups and --ep-size divide."
        )


def _dispatcher(flag_name: str, name: str) -> str:
    if (name := _DISPATCHER_ALIASES.get(name, name)) in _BUILT_IN:
        return name
    installed = importlib.metadata.entry_points(group=DISPATCHER_ENTRY_POINTS).names
    if found := [known for known in installed if values.name(known) == values.name(name)]:
        return min(found)
    if name in VENDOR_DISPATCHERS:
        return "all_to_all"
    known = ", ".join(dict.fromkeys([*_BUILT_IN, *VENDOR_DISPATCHERS, *sorted(installed)]))
    raise UserError(f"{flag_name} {name!r}: no plug-in supplies it; expected one of {known}")


def _hierarchy(args: Arguments, topology: Topology, router_groups: int) -> tuple[int, int]:
    nodes, rest = divmod(topology.tp_size, topology.node_size)
    flat = args[flags.EPLB_ALGORITHM] == "deepseek"
    if flat or nodes < 2 or rest or router_groups % nodes or topology.ep_size % nodes:
        return 1, 1
    return nodes, router_groups
