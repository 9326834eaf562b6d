"""A mixture of experts (MoE): gated feed-forward networks, of which a router picks a few for each token."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.interface import Experts, Kernels, Norm
from ..interface import Batch
from ..linear import Linear
from ..spec import Mixture
from ..weights import Weights


@dataclass(frozen=True, slots=True)
class MixtureBlock:
    kernels: Kernels
    norm: Norm
    router: Linear
    experts: Experts

    @classmethod
    def load(cls, spec: Mixture, weights: Weights, layer: int, norm: Norm) -> "MixtureBlock":
        hidden, halves = len(norm.weight), [(spec.width, 1)] * 2 * spec.experts
        experts = Experts(
            gate_up=weights.matrix("experts_up", layer, (spec.experts, 2 * spec.width, hidden), halves),
            down=weights.matrix("experts_down", layer, (spec.experts, hidden, spec.width), "columns"),
            top_k=spec.top_k,
            renormalize=spec.renormalize,
            activation=spec.activation,
        )
        router = Linear(weights.kernels, weights.tensor("router", layer, (spec.experts, hidden)))
        return cls(weights.kernels, norm, router, experts)

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.norm(x, self.norm)

    def write(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        residual = x.new_zeros(x.shape) if residual is None else residual
        return self.kernels.mix_experts(x, self.router(x), self.experts, residual)
