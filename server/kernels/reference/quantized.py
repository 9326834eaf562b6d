"""The reference of the products with 8-bit weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized import FP8, Quantized

_FEW_TOKENS = 24  # for more, converting the whole matrix once is faster


def quantized_product(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    values = weight.values
    if values.dtype == FP8:
        y = F.linear(Quantized.of(x, FP8).widened(), weight.widened())
    elif x.dtype != torch.bfloat16:  # float32, because sums of unscaled weights can overflow float16
        y = F.linear(x.float(), values.float()).mul_(weight.scales)
    elif len(x) <= _FEW_TOKENS and values.shape[1] % 16 == 0:  # it reads rows in whole vectors
        # It would round the scales to bfloat16, so it is given ones.
        y = torch._weight_int8pack_mm(x, values, x.new_ones(len(values))) * weight.scales
    else:
        y = F.linear(x, values.to(x.dtype)) * weight.scales  # bfloat16 holds every int8 exactly
    return (y if bias is None else y.add_(bias)).to(x.dtype)
