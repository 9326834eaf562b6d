"""Matrix products, and the form of a weight that a CPU multiplies fastest."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized import Joined, Matrix, Quantized

_USUAL_TOKENS = 16  # a hint for the layout, which then serves any number
_SMALL_BYTES = 4 << 20  # for one token, a call to oneDNN costs about as much as reading a quarter of this


@dataclass(frozen=True, slots=True)
class Packed:
    """Given a plain matrix, oneDNN rearranges it in every call. This one has been rearranged already."""

    blocks: Tensor
    transposed: Tensor | None  # [K, N]: a small matrix is also kept plain, for single tokens


def prepare(weight: Tensor) -> Tensor | Packed:
    if weight.is_cpu and weight.dtype == torch.bfloat16 and _can_pack():
        return Packed(_pack(weight), weight.T if weight.nbytes <= _SMALL_BYTES else None)
    return weight


def product(x: Tensor, weight: Matrix | Packed, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Packed):
        if weight.transposed is None or x.shape[0] > 1:
            return _packed_product(x, weight.blocks, bias)
        y = _without_onednn(x, weight.transposed)
        return y if bias is None else y.add_(bias)
    if isinstance(weight, Tensor):
        return F.linear(x, weight, bias)
    if isinstance(weight, Joined):
        y = torch.cat([product(x, part, None) for part in weight.parts], dim=1)
    else:
        y = F.linear(
            Quantized.of(x).widened() if isinstance(weight, Quantized) else x.float(), weight.widened()
        )
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _without_onednn(x: Tensor, transposed: Tensor) -> Tensor:
    """Only this switch leads to torch's own matrix-vector kernel."""
    torch._C._set_mkldnn_enabled(False)
    try:
        return torch.mm(x, transposed)
    finally:
        torch._C._set_mkldnn_enabled(True)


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
