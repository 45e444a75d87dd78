"""Building the model that the settings name: on the meta device to measure it, and then for use."""

import gc
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType

import structlog
import torch
from torch import Tensor

from outrider.checkpoint.plugins import blaming, families_of
from outrider.checkpoint.shards import has_weights, mtp_layer, tensor_names
from outrider.config.footprint import Footprint
from outrider.protocol.control import CacheGroups
from outrider.protocol.settings import Settings
from outrider.worker.caches import Caches
from outrider.worker.decoder import Decoder, Model
from outrider.worker.kernels.interface import Kernels
from outrider.worker.kernels.reference.backend import ReferenceKernels
from outrider.worker.layers.scope import Scope
from outrider.worker.weights.dummy import DummyTensors
from outrider.worker.weights.loader import Loader
from outrider.worker.weights.sources import Tensors
from outrider.worker.weights.stored import StoredTensors

OPTIONAL_TENSORS = "rotary_emb.inv_freq", "lm_head.weight", "k_proj.k_scale", "v_proj.v_scale"
MAX_LOAD_THREADS = 16

log = structlog.get_logger()


def measure(settings: Settings) -> Footprint:
    """Where the weights are at hand, this also checks every tensor's name, type and shape."""
    kernels = ReferenceKernels(torch.device("meta"), getattr(torch, settings.dtype))
    model, scope = _build(settings, kernels, settings.context_length, lambda group: 0)
    weights, sizes = scope.loader.weight_bytes, scope.caches.token_bytes
    windows = {window: size for window, size in sizes.items() if window}
    buffers = max(0, _meta_bytes(model) - weights)
    return Footprint(scope.loader.parameters, weights, buffers, sizes[None], windows)


def load_model(settings: Settings, kernels: Kernels, groups: CacheGroups, positions: int) -> Model:
    slots = [(group.pages + 1) * settings.page_size for group in groups.in_order]  # With page 0.
    model, scope = _build(settings, kernels, positions, slots.__getitem__)
    if widened := scope.loader.widened:
        log.warning(
            "Some modules are dequantised, since they share a matmul with others stored otherwise",
            count=len(widened),
            first=widened[0],
        )
    return model


def _build(
    settings: Settings, kernels: Kernels, positions: int, slots: Callable[[int], int]
) -> tuple[Model, Scope]:
    spec, plugin = settings.model, settings.model_plugin
    dtype = getattr(torch, settings.dtype)
    loader = Loader(_tensors(settings), kernels, dtype, int8=settings.quantization == "int8")
    scope = Scope(settings, kernels, loader, Caches(settings, kernels, positions, slots))
    model = _from_plugin(plugin, scope) if plugin else Decoder(scope, spec)

    def optional(name: str) -> bool:
        return name.endswith(OPTIONAL_TENSORS) or mtp_layer(name, spec) in range(spec.mtp_layers)

    # More threads than cores, since some wait for the disk.
    loader.finish(min(MAX_LOAD_THREADS, 2 * settings.cpu_threads), optional)
    return model, scope


def _from_plugin(plugin: str, scope: Scope) -> Model:
    spec = scope.settings.model
    with blaming(plugin):
        model = families_of(plugin)[spec.architecture].build(scope, spec)
        if not isinstance(model, Model):
            raise TypeError(f"build returned {type(model).__name__}, without a model's two methods")
    return model


def _tensors(settings: Settings) -> Tensors:
    folder, declared = Path(settings.model_folder), settings.model.quantisation
    if settings.load_format == "safetensors" and has_weights(folder):
        return StoredTensors(folder, declared)
    return DummyTensors(getattr(torch, settings.dtype), declared, tensor_names(folder))


def _meta_bytes(root: object) -> int:
    """Of every tensor on the meta device that an object leads to, however a plug-in keeps it."""
    seen, storages, queue = {id(root)}, set(), [root]
    while queue:
        if isinstance(item := queue.pop(), Tensor):
            storages |= {item.untyped_storage()} if item.is_meta else set()
        elif not isinstance(item, type | ModuleType | FunctionType | Scope):
            queue += (new := [one for one in gc.get_referents(item) if id(one) not in seen])
            seen.update(map(id, new))
    return sum(storage.nbytes() for storage in storages)
