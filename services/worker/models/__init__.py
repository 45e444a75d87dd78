"""Model families. A model composes layers, and knows nothing of devices, back ends or flags."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor

from outrider.protocol.settings import ModelSpec
from outrider.worker.kernels.interface import Batch
from outrider.worker.layers import Scope
from outrider.worker.models.dense import DenseModel


class Model(Protocol):
    def hidden_states(self, batch: Batch) -> Tensor:
        """[tokens, hidden], after the final norm."""

    def logits(self, hidden: Tensor) -> Tensor: ...


MODELS: Mapping[str, Callable[[Scope, ModelSpec], Model]] = {
    "LlamaForCausalLM": DenseModel,
    "Qwen2ForCausalLM": DenseModel,
    "Qwen3ForCausalLM": DenseModel,
}
