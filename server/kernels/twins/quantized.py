"""The twin of the products with 8-bit weights."""

import torch.nn.functional as F
from torch import Tensor

from ..quantized import FP8, Quantized


def quantized_product(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    wide = Quantized.of(x, FP8).widened() if weight.values.dtype == FP8 else x.float()
    y = F.linear(wide, weight.widened())
    return (y if bias is None else y.add_(bias)).to(x.dtype)
