"""A mixture of experts (MoE): gated feed-forward networks, of which a router picks a few for each token."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ...kernels.interface import Experts, Kernels, Norm, Routing
from ..interface import Batch
from ..linear import Linear
from ..spec import Mixture
from ..weights import Weights


@dataclass(frozen=True, slots=True)
class MixtureBlock:
    kernels: Kernels
    norm: Norm
    router: Linear
    routing: Routing
    experts: Experts

    @classmethod
    def load(cls, spec: Mixture, weights: Weights, layer: int, norm: Norm) -> "MixtureBlock":
        hidden, count = len(norm.weight), spec.experts + spec.shared
        halves = [(spec.width, 1)] * 2 * count
        experts = Experts(
            gate_up=weights.matrix("experts_up", layer, (count, 2 * spec.width, hidden), halves),
            down=weights.matrix("experts_down", layer, (count, hidden, spec.width), "columns"),
            activation=spec.activation,
        )
        rows = weights.tensor("router", layer, (count, hidden))
        aligned = weights.computed(lambda: F.pad(rows, (0, 0, 0, -count % 8)))  # cuBLAS is slow at odd widths
        routing = Routing(spec.experts, spec.top_k, spec.renormalize, spec.shared)
        return cls(weights.kernels, norm, Linear(weights.kernels, aligned), routing, experts)

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.norm(x, self.norm)

    def write(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        residual = x.new_zeros(x.shape) if residual is None else residual
        return self.kernels.mix_experts(
            x, self.kernels.route(self.router(x), self.routing), self.experts, residual
        )
