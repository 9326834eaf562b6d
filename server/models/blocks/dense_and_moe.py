"""A dense block beside a mixture of experts. Each one's result is normalized before the two are added."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.interface import Kernels, Norm, Routing
from ..interface import Batch
from ..linear import Linear, Writer
from ..spec import DenseAndMixture
from ..weights import Weights
from .dense import DenseBlock
from .moe import load_experts
from .residual import Residual
from .routers import router_matrix


@dataclass(frozen=True, slots=True)
class DenseAndMixtureBlock:
    kernels: Kernels
    dense: Residual
    mix: Writer  # from the residual stream to the experts' result, summed over the ranks
    post_norm: Norm

    @classmethod
    def load(cls, spec: DenseAndMixture, weights: Weights, layer: int, norm: Norm) -> Residual:
        kernels, hidden, mixture = weights.kernels, len(norm.weight), spec.mixture
        # The router has a norm of its own, to unit length, and a learned factor on each expert's weight.
        gain = weights.tensor("router_norm", layer, (hidden,), dtype=torch.float32)
        router_norm = replace(norm, weight=weights.computed(lambda: gain * hidden**-0.5))
        router = Linear(kernels, router_matrix(weights, layer, mixture.experts, hidden), norm=router_norm)
        scales = weights.tensor("expert_scales", layer, (mixture.experts,), dtype=torch.float32)
        routing = Routing(mixture.experts, mixture.top_k, mixture.renormalize, scales=scales)
        experts, experts_norm = (
            load_experts(mixture, weights, layer, hidden),
            weights.norm("experts_norm", layer),
        )

        def mix(x: Tensor, residual: Tensor | None = None) -> Tensor:
            residual = torch.zeros_like(x) if residual is None else residual
            picks = kernels.route(router(x), routing)
            return kernels.mix_experts(kernels.norm(x, experts_norm), picks, experts, residual)

        dense = DenseBlock.load(spec.dense, weights, layer, norm)
        block = cls(
            kernels,
            Residual.of(dense, weights, weights.norm("dense_post_norm", layer)),
            weights.all_reduced(mix),
            weights.norm("experts_post_norm", layer),
        )
        return Residual(block.read, lambda x, residual=None: x if residual is None else residual.add_(x))

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.norm(self.mix(x), self.post_norm, self.dense.write(self.dense.read(x, batch)))
