"""The second block of a layer. `read` takes in the residual stream, and `write` adds the result to it.

They are two steps so that a layer can run attention between them.
"""

from dataclasses import dataclass

from torch import Tensor

from ..kernels.interface import Experts, Kernels, Norm
from .linear import Linear
from .spec import Dense, Mixture
from .weights import Weights


@dataclass(frozen=True, slots=True)
class DenseBlock:
    read: Linear
    write: Linear

    @classmethod
    def load(cls, spec: Dense, weights: Weights, layer: int, norm: Norm, prefix: str = "") -> "DenseBlock":
        hidden = len(norm.weight)
        up = weights.linear(
            f"{prefix}up",
            layer,
            (2 * spec.width if spec.gated else spec.width, hidden),
            bias=spec.bias,
            norm=norm,
            activation=spec.activation,
            gated=spec.gated,
        )
        return cls(up, weights.linear(f"{prefix}down", layer, (hidden, spec.width), bias=spec.bias))


@dataclass(frozen=True, slots=True)
class MixtureBlock:
    kernels: Kernels
    norm: Norm
    router: Linear
    experts: Experts

    @classmethod
    def load(cls, spec: Mixture, weights: Weights, layer: int, norm: Norm) -> "MixtureBlock":
        hidden = len(norm.weight)
        experts = Experts(
            gate_up=weights.matrix("experts_up", layer, (spec.experts, 2 * spec.width, hidden)),
            down=weights.matrix("experts_down", layer, (spec.experts, hidden, spec.width)),
            top_k=spec.top_k,
            renormalize=spec.renormalize,
            activation=spec.activation,
        )
        router = Linear(weights.kernels, weights.tensor("router", layer, (spec.experts, hidden)))
        return cls(weights.kernels, norm, router, experts)

    def read(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x, self.norm)

    def write(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        residual = x.new_zeros(x.shape) if residual is None else residual
        return self.kernels.mix_experts(x, self.router(x), self.experts, residual)
