"""RMSNorm and LayerNorm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Norm
from .launch import let_next_start, run, wait


def norm(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x) if residual is None else residual
    block = triton.next_power_of_2(x.shape[1])
    run(
        _norm, (len(x),), x, norm.weight, norm.bias, out, norm.eps,
        WIDTH=x.shape[1], BLOCK=block, CENTERED=norm.centered, ADD=residual is not None,
        num_warps=min(16, max(1, block // 512)),
    )  # fmt: skip
    return out


@triton.jit
def normalize(y, gain, bias, eps, WIDTH: tl.constexpr, CENTERED: tl.constexpr):
    """y and gain are a row's values, with zeros past WIDTH. bias is a pointer."""
    columns = tl.arange(0, y.shape[0])
    if CENTERED:
        y = tl.where(columns < WIDTH, y - tl.sum(y) / WIDTH, 0)
    y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + columns, columns < WIDTH, 0).to(tl.float32)
    return y


@triton.jit
def _norm(
    x, weight, bias, out, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CENTERED: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside, 0).to(tl.float32)
    wait(PDL)
    y = normalize(tl.load(x + at, inside, 0).to(tl.float32), gain, bias, eps, WIDTH, CENTERED)
    if ADD:
        y += tl.load(out + at, inside, 0).to(tl.float32)
    tl.store(out + at, y, inside)
