"""Activations: a kernel for the results of cuBLAS, and the function that our own products end with."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from .launch import let_next_start, run, wait

_BLOCK = 2048
_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def activate_rows(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty(len(x), width)
    grid = (triton.cdiv(width, _BLOCK), len(x))
    run(_activate_rows, grid, x, out, WIDTH=width, BLOCK=_BLOCK, ACTIVATION=activation, GATED=gated)
    return out


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    grid = (triton.cdiv(x.shape[1], _BLOCK), len(x))
    run(_sigmoid_gate, grid, x, gates, WIDTH=x.shape[1], STRIDE=gates.stride(0), BLOCK=_BLOCK)
    return x


@triton.jit
def _sigmoid_gate(
    x, gates, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    let_next_start(PDL)
    token, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, inside = x + token * WIDTH + columns, columns < WIDTH
    wait(PDL)
    gate = tl.sigmoid(tl.load(gates + token * STRIDE + columns, inside, 0).to(tl.float32))
    tl.store(x, tl.load(x, inside, 0).to(tl.float32) * gate, inside)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp2(x * -1.4426950408889634))  # exp2 is one instruction, and exp is four
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)
    elif ACTIVATION == "clamped_swiglu":
        x = tl.minimum(x, _LIMIT, tl.PropagateNan.ALL)
        x = x * tl.sigmoid(x * _ALPHA)
    return x


@triton.jit
def gated_half(up, ACTIVATION: tl.constexpr):
    """What an activated gate multiplies."""
    if ACTIVATION == "clamped_swiglu":
        up = tl.clamp(up, -_LIMIT, _LIMIT, tl.PropagateNan.ALL) + 1
    return up


@triton.jit
def _activate_rows(
    x,
    out,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
):
    let_next_start(PDL)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    start = tl.program_id(1).to(tl.int64) * WIDTH
    x += start * (2 if GATED else 1) + columns
    wait(PDL)
    y = activate(tl.load(x, inside, 0).to(tl.float32), ACTIVATION)
    if GATED:
        y *= gated_half(tl.load(x + WIDTH, inside, 0).to(tl.float32), ACTIVATION)
    tl.store(out + start + columns, y, inside)
