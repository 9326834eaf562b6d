"""Routers: from a token to its experts, and their weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.interface import Picks, Routing, SigmoidRouting
from ..linear import Linear
from ..spec import Mixture, SigmoidRouter
from ..weights import Weights

Router = Callable[[Tensor], Picks]
_ALIGNMENT = 8  # cuBLAS is slow at other widths


def load_router(spec: Mixture, weights: Weights, layer: int, hidden: int) -> Router:
    if spec.router is not None:
        return _sigmoid_router(spec, spec.router, weights, layer, hidden)
    kernels, count, padded = weights.kernels, spec.experts + spec.shared, None
    if spec.bias:
        bias = weights.bias("router", layer, count)
        padded = weights.computed(lambda: F.pad(bias, (0, -count % _ALIGNMENT)))
    logits = Linear(kernels, router_matrix(weights, layer, count, hidden), padded)
    routing = Routing(spec.experts, spec.top_k, spec.renormalize, spec.shared)
    return lambda x: kernels.route(logits(x), routing)


def router_matrix(
    weights: Weights, layer: int, count: int, hidden: int, dtype: torch.dtype | None = None
) -> Tensor:
    rows = weights.tensor("router", layer, (count, hidden), dtype=dtype)
    return weights.computed(lambda: F.pad(rows, (0, 0, 0, -count % _ALIGNMENT)))


def _sigmoid_router(
    spec: Mixture, router: SigmoidRouter, weights: Weights, layer: int, hidden: int
) -> Router:
    """It is trained in float32, and its scores crowd too closely for less."""
    kernels = weights.kernels
    logits = Linear(kernels, router_matrix(weights, layer, spec.experts, hidden, torch.float32))
    bias = weights.bias("router_bias", layer, spec.experts, dtype=torch.float32)
    routing = SigmoidRouting(
        bias, spec.top_k, router.groups, router.top_groups, spec.renormalize, router.scale, spec.shared
    )
    return lambda x: kernels.route_by_sigmoid(logits(x.float()), routing)
