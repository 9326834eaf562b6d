"""Twins of the kernels that work on each token by itself."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import Activation, Experts, Norm, RowState
from ..quantized import FP8, LARGEST, Matrix, Quantized
from .quantized import quantized_product

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def feed(inputs: Tensor, rows: RowState) -> Tensor:
    tokens, positions, slots, row = inputs
    rows.table[row, positions] = slots
    return torch.where(tokens < 0, rows.last_tokens[row], tokens)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    if norm.centered:
        wide = wide - wide.mean(-1, keepdim=True)
    wide = F.rms_norm(wide, wide.shape[-1:], eps=norm.eps).mul_(norm.weight)
    if norm.bias is not None:
        wide += norm.bias
    return wide.to(x.dtype)


def norm(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    y = _normalize(x, norm)
    return y if residual is None else residual.add_(y)


def prepare(weight: Tensor) -> Tensor:
    return weight


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    x = x if norm is None else _normalize(x, norm)
    y = quantized_product(x, weight, bias) if isinstance(weight, Quantized) else F.linear(x, weight, bias)
    if out is not None:
        return out.copy_(y)
    if activation is None:
        return y if residual is None else residual.add_(y)
    if not gated:
        return _ACTIVATIONS[activation](y)
    gate, up = y.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gate).mul_(up)


def rotate_and_store(
    qkv: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotary: Tensor | None = None,
    head_norms: tuple[Norm, Norm] | None = None,
) -> Tensor:
    _, _, kv_heads, size = cache.shape
    heads = qkv.view(len(qkv), -1, size)  # [T, H + 2G, D], changed in place
    queries = heads[:, : -2 * kv_heads]
    if head_norms is not None:
        for part, head_norm in zip((queries, heads[:, -2 * kv_heads : -kv_heads]), head_norms, strict=True):
            part.copy_(_normalize(part, head_norm))
    if rotary is not None:
        cos, sin = rotary.index_select(0, positions).unsqueeze(1).chunk(2, dim=-1)
        turned = heads[:, :-kv_heads, : rotary.shape[1]]
        a, b = turned.chunk(2, dim=-1)
        turned.copy_(torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1))
    stored = heads[:, -2 * kv_heads :].unflatten(1, (2, kv_heads)).transpose(0, 1)
    cache[:, slots] = stored.clamp(-LARGEST[FP8], LARGEST[FP8]).to(FP8) if cache.dtype == FP8 else stored
    return queries


def mix_experts(x: Tensor, router_logits: Tensor, experts: Experts, residual: Tensor) -> Tensor:
    # A stable sort, so that of two equally likely experts the first wins, as it does in the kernel.
    ranked = router_logits.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    weights, chosen = ranked.values[:, : experts.top_k], ranked.indices[:, : experts.top_k]
    if experts.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    mixed = residual.to(torch.float32, copy=True)
    for expert in chosen.flatten().unique().tolist():
        tokens, rank = torch.where(chosen == expert)
        inner = linear(x[tokens], experts.gate_up[expert], activation=experts.activation, gated=True)
        mixed.index_add_(0, tokens, linear(inner, experts.down[expert]) * weights[tokens, rank, None])
    return residual.copy_(mixed)
