"""A mixture of experts (MoE): gated feed-forward networks, of which a router picks a few for each token."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.interface import Experts, Kernels, Norm
from ..interface import Batch
from ..spec import Mixture
from ..weights import Weights
from .routers import Router, load_router


@dataclass(frozen=True, slots=True)
class MixtureBlock:
    kernels: Kernels
    norm: Norm
    router: Router
    experts: Experts

    @classmethod
    def load(cls, spec: Mixture, weights: Weights, layer: int, norm: Norm) -> "MixtureBlock":
        hidden = len(norm.weight)
        experts = load_experts(spec, weights, layer, hidden)
        return cls(weights.kernels, norm, load_router(spec, weights, layer, hidden), experts)

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.norm(x, self.norm)

    def write(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        residual = x.new_zeros(x.shape) if residual is None else residual
        return self.kernels.mix_experts(x, self.router(x), self.experts, residual)


def load_experts(spec: Mixture, weights: Weights, layer: int, hidden: int) -> Experts:
    count = spec.experts + spec.shared
    halves, up_bias, down_bias = [(spec.width, 1)] * 2 * count, None, None
    if spec.bias:
        up_bias = weights.bias("experts_up_bias", layer, count * 2 * spec.width, halves).view(count, -1)
        down_bias = weights.bias("experts_down_bias", layer, count * hidden, "columns").view(count, -1)
    return Experts(
        weights.matrix("experts_up", layer, (count, 2 * spec.width, hidden), halves),
        weights.matrix("experts_down", layer, (count, hidden, spec.width), "columns"),
        spec.activation,
        up_bias,
        down_bias,
    )
