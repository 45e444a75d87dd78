"""A mixture of experts, with or without a shared one."""

from torch import Tensor

from outrider.protocol.models import ExpertsSpec, MlpSpec
from outrider.worker.layers.basic import GatedMLP, Linear
from outrider.worker.layers.scope import Scope


class MixtureOfExperts:
    def __init__(self, scope: Scope, hidden: int, spec: ExpertsSpec) -> None:
        self.kernels, self.routing = scope.kernels, spec.routing
        self.router = Linear(scope, hidden, {"gate": spec.count}, precise=True).matrix
        bias = "gate.e_score_correction_bias"
        self.bias = scope.take(bias, spec.count, precise=True) if spec.choice_bias else None
        each = [scope / "experts" / index for index in range(spec.count)]
        self.gate_up = scope.loader.matrix(
            [
                [e.source(name, spec.width, hidden) for name in ("gate_proj", "up_proj")]
                for e in each
            ]
        )
        self.down = scope.loader.matrix([[e.source("down_proj", hidden, spec.width)] for e in each])
        shared = MlpSpec(spec.shared_width)
        self.shared = GatedMLP(scope / "shared_experts", hidden, shared) if shared.width else None

    def __call__(self, x: Tensor) -> Tensor:
        ids, weights = self.kernels.route(x, self.router, self.bias, self.routing)
        outputs = self.kernels.experts(x, ids, self.gate_up, self.down)
        return self.kernels.combine(outputs, weights, self.shared(x) if self.shared else None)
