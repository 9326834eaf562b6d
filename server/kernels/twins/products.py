"""Matrix products, and the form of a weight that a CPU multiplies fastest."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized import Matrix, Quantized
from .quantized import quantized_product

_USUAL_TOKENS = 16  # a hint for the layout, which then serves any number


def prepare(weight: Tensor) -> Tensor:
    """Given a plain matrix, oneDNN rearranges it in every call. This does that once."""
    if weight.is_cpu and weight.dtype == torch.bfloat16 and _can_pack():
        return _pack(weight)
    return weight


def product(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Quantized):
        return quantized_product(x, weight, bias)
    return _packed_product(x, weight, bias) if weight.is_mkldnn else F.linear(x, weight, bias)


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)
    return packed


def _packed_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", (), "")
    return y


@cache
def _can_pack() -> bool:
    """The operators are private, and some builds and processors lack them, so they are tried out."""
    weight = torch.arange(48, dtype=torch.bfloat16).view(6, 8)
    try:
        return torch.equal(_packed_product(torch.eye(8, dtype=weight.dtype), _pack(weight), None), weight.T)
    except (AttributeError, RuntimeError):
        return False
