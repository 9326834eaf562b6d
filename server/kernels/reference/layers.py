"""References for the kernels that work on each token by itself."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import POSITIONS, ROWS, SLOTS, TOKENS, Activation, Experts, Norm, Picks, Routing, RowState
from ..quantized import Matrix
from .gemm import Packed, product

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def feed(inputs: Tensor, rows: RowState) -> Tensor:
    words = inputs.numpy()
    for table, slots in zip(rows.tables.numpy(), words[SLOTS:], strict=True):
        table[words[ROWS, slots >= 0], words[POSITIONS, slots >= 0]] = slots[slots >= 0]
    return torch.where(inputs[TOKENS] < 0, rows.last_tokens[inputs[ROWS]], inputs[TOKENS])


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
    return _ACTIVATIONS[activation](gate).mul_(up)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    return x.mul_(gates.float().sigmoid())


def route(logits: Tensor, routing: Routing) -> Picks:
    ranked = logits[:, : routing.experts].float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    weights, ids = ranked.values[:, : routing.top_k], ranked.indices[:, : routing.top_k]
    if routing.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    if routing.shared:
        ids = F.pad(ids, (0, 1), value=routing.experts)
        weights = torch.cat((weights, logits[:, routing.experts, None].float().sigmoid()), dim=1)
    return Picks(ids.int(), weights)


def mix_experts(
    x: Tensor, picks: Picks, experts: Experts, residual: Tensor, linear: Callable[..., Tensor] = linear
) -> Tensor:
    mixed = residual.to(torch.float32, copy=True)
    for expert in picks.ids.flatten().unique().tolist():
        tokens, rank = torch.where(picks.ids == expert)
        inner = linear(x[tokens], experts.gate_up[expert], activation=experts.activation, gated=True)
        mixed.index_add_(0, tokens, linear(inner, experts.down[expert]) * picks.weights[tokens, rank, None])
    return residual.copy_(mixed)
