"""References for the kernels that work on each token by itself."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import (
    POSITIONS,
    ROWS,
    SLOTS,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    TOKENS,
    Activation,
    Experts,
    Norm,
    Picks,
    RowState,
)
from ..quantized import Matrix
from .gemm import Packed, product


def _clamped_gate(x: Tensor) -> Tensor:
    x = x.clamp(max=SWIGLU_LIMIT)
    return x * (SWIGLU_ALPHA * x).sigmoid()


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "clamped_swiglu": _clamped_gate,
}


def feed(inputs: Tensor, rows: RowState) -> Tensor:
    words = inputs.numpy()
    for table, slots in zip(rows.tables.numpy(), words[SLOTS:], strict=True):
        table[words[ROWS, slots >= 0], words[POSITIONS, slots >= 0]] = slots[slots >= 0]
    return torch.from_numpy(np.where(words[TOKENS] < 0, rows.last_tokens.numpy()[words[ROWS]], words[TOKENS]))


def normalize(x: Tensor, norm: Norm) -> Tensor:
    width = x.shape[-1]
    if x.numel() == width and not norm.centered and norm.bias is None and norm.weight.dtype == x.dtype:
        # One token's scale is a number, which leaves one product, computed in float32 and rounded once.
        length = torch.linalg.vector_norm(x, dtype=torch.float32).item()
        return torch.addcmul(_zero(x.dtype), x, norm.weight, value=(length**2 / width + norm.eps) ** -0.5)
    wide = x.to(torch.float32, copy=True)
    if norm.centered:
        wide -= wide.mean(-1, keepdim=True)
    scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(width).add_(norm.eps).rsqrt_()
    wide.mul_(scale).mul_(norm.weight)
    if norm.bias is not None:
        wide += norm.bias
    return wide.to(x.dtype)


@cache
def _zero(dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype)


def norm(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    y = normalize(x, norm)
    return y if residual is None else residual.add_(y)


def linear(
    x: Tensor,
    weight: Matrix | Packed,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    y = product(x if norm is None else normalize(x, norm), weight, bias)
    return finish(y, activation, gated, residual, out)


def finish(
    y: Tensor, activation: Activation | None, gated: bool, residual: Tensor | None, out: Tensor | None
) -> Tensor:
    if out is not None:
        return out.copy_(y)
    if activation is None:
        return y if residual is None else residual.add_(y)
    if not gated:
        return _ACTIVATIONS[activation](y)
    gate, up = y.chunk(2, dim=-1)
    if activation == "clamped_swiglu":
        up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
    return _ACTIVATIONS[activation](gate).mul_(up)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    return x.mul_(gates.float().sigmoid())


def mix_experts(
    x: Tensor, picks: Picks, experts: Experts, residual: Tensor, linear: Callable[..., Tensor] = linear
) -> Tensor:
    mixed = residual.to(torch.float32, copy=True)
    for expert in picks.ids.flatten().unique().tolist():
        tokens, rank = torch.where(picks.ids == expert)
        up_bias, down_bias = (
            b if b is None else b[expert] for b in (experts.gate_up_bias, experts.down_bias)
        )
        inner = linear(x[tokens], experts.gate_up[expert], up_bias, activation=experts.activation, gated=True)
        mixed.index_add_(
            0, tokens, linear(inner, experts.down[expert], down_bias) * picks.weights[tokens, rank, None]
        )
    return residual.copy_(mixed)
