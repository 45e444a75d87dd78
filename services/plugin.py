"""What a model plug-in may use. These names stay compatible; the rest of `outrider` is internal."""

from outrider.checkpoint.families import DIALECTS as _DIALECTS
from outrider.checkpoint.families.common import Fields
from outrider.checkpoint.plugins import Family
from outrider.errors import UserError
from outrider.protocol.models import (
    ExpertsSpec,
    GroupedSpec,
    IndexerSpec,
    LatentSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Rope,
    Routing,
    Unscaled,
)
from outrider.worker.decoder import Block, Decoder, Model
from outrider.worker.kernels.interface import Batch
from outrider.worker.layers.attention import GroupedAttention
from outrider.worker.layers.basic import GatedMLP, Linear, Residual, RMSNorm
from outrider.worker.layers.experts import MixtureOfExperts
from outrider.worker.layers.latent import LatentAttention
from outrider.worker.layers.scope import Scope

__all__ = [
    "Batch", "Block", "Decoder", "ExpertsSpec", "Family", "GatedMLP", "GroupedAttention",
    "GroupedSpec", "IndexerSpec", "LatentAttention", "LatentSpec", "LayerSpec", "Linear",
    "MixtureOfExperts", "MlpSpec", "Model", "ModelSpec", "RMSNorm", "Residual", "Rope", "Routing",
    "Scope", "Unscaled", "UserError", "read_as",
]  # fmt: skip


def read_as(architecture: str, config: Fields) -> ModelSpec:
    """Reads a config as that of a built-in architecture."""
    if architecture not in _DIALECTS:
        raise UserError(f"read_as: {architecture!r} is none of {', '.join(_DIALECTS)}")
    return _DIALECTS[architecture].read(config)
