"""Our own matrix products, with the bias, the activation and the residual in the same kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Activation, Norm
from . import normalization
from .activation import activate, gated_half
from .launch import let_next_start, prefetch, run, wait


class Tiles(NamedTuple):
    tokens: int
    rows: int  # of the weight; when gated, gate and up rows alternate
    depth: int
    warps: int
    stages: int
    sliced: bool = False  # each warp takes a slice of the depth, in skinny_gemm.py


class Scales(NamedTuple):
    """Of the operands that are in FP8."""

    tokens: Tensor | None = None  # [T]
    rows: Tensor | None = None  # [N]


UNSCALED = Scales()


def absorbable(x: Tensor, norm: Norm | None, most_tokens: int = 1) -> tuple[Tensor, Norm | None]:
    """Applies the norm, unless the product's kernel can: it takes in an RMSNorm of up to so many tokens."""
    if norm is not None and (len(x) > most_tokens or norm.centered or norm.bias is not None):
        return normalization.norm(x, norm), None
    return x, norm


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    tiles: Tiles,
    norm: Norm | None,
    activation: Activation | None,
    add: bool,
    scales: Scales = UNSCALED,
) -> Tensor:
    """Fills `out`, or adds to it. The product is gated if `out` is half as wide as the weight is tall."""
    (count, depth), width = x.shape, out.shape[1]
    constants = {
        "WIDTH": width, "DEPTH": depth, "ROWS": tiles.rows, "BLOCK": tiles.depth,
        "ACTIVATION": activation, "GATED": width < len(weight), "ADD": add,
        "num_warps": tiles.warps, "num_stages": tiles.stages,
    }  # fmt: skip
    blocks = triton.cdiv(len(weight), tiles.rows)
    if tiles.tokens == 1:
        gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        run(_gemv, (blocks, count), x, weight, *scales, bias, gain, out, eps, **constants)
    else:
        grid = (triton.cdiv(count, tiles.tokens), blocks)  # neighbours share a block of the weight in L2
        run(_gemm, grid, x, weight, *scales, bias, out, count, TOKENS=tiles.tokens, **constants)
    return out


@triton.jit
def weight_rows(block, WIDTH: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr):
    """A tile's rows of the weight. Those past its end repeat earlier ones, so that loads need no mask."""
    rows = block * ROWS + tl.arange(0, ROWS)
    return rows // 2 % WIDTH + rows % 2 * WIDTH if GATED else rows % WIDTH


@triton.jit
def multiply(x_rows, live, w_rows, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """From pointers to the starts of M input rows and N weight rows, their [M, N] product in float32.

    Input rows that are not live are masked. Were they copies of one row, all programs would queue for it.
    """
    steps = tl.arange(0, BLOCK)[None, :]
    x_tile, w_tile = x_rows[:, None] + steps, w_rows[:, None] + steps
    M: tl.constexpr = x_rows.shape[0]
    N: tl.constexpr = w_rows.shape[0]
    y = tl.zeros((M, N), tl.float32)
    for start in range(0, DEPTH, BLOCK):
        if DEPTH % BLOCK == 0:
            x, w = tl.load(x_tile + start, live[:, None], 0.0), tl.load(w_tile + start)
        else:
            inside = steps < DEPTH - start
            x, w = tl.load(x_tile + start, live[:, None] & inside, 0.0), tl.load(w_tile + start, inside, 0.0)
        y = tl.dot(x, w.to(x.dtype).T, y, input_precision="tf32x3")
    return y


@triton.jit
def rescale(y, token_scales, tokens, row_scales, rows):
    """Undoes the scaling of quantized operands in their product y [M, N]."""
    if token_scales is not None:
        y *= tl.load(token_scales + tokens)[:, None]
    if row_scales is not None:
        y *= tl.load(row_scales + rows)[None, :]
    return y


@triton.jit
def finish(
    y,
    out_rows,
    live,
    block,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
):
    """Activates a tile y [M, ROWS] and stores its live rows, given pointers to their starts."""
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = activate(gate, ACTIVATION) * gated_half(up, ACTIVATION)
    else:
        result = activate(y, ACTIVATION)
    columns = block * result.shape[1] + tl.arange(0, result.shape[1])
    out, inside = out_rows[:, None] + columns[None, :], live[:, None] & (columns < WIDTH)[None, :]
    if ADD:
        result += tl.load(out, inside, 0).to(tl.float32)
    tl.store(out, result, inside)


@triton.jit
def sum_runs(products, RUN: tl.constexpr):
    """Sums the neighbouring columns that one thread holds, which leaves its registers to loads in flight."""
    return tl.sum(tl.reshape(products, (products.shape[0], products.shape[1] // RUN, RUN)), 2)


@triton.jit
def _gemv(
    x, weight, token_scales, row_scales, bias, gain, out, eps,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    block, token = tl.program_id(0), tl.program_id(1)
    x, rows = x + token * DEPTH, weight_rows(block, WIDTH, ROWS, GATED)
    # A thread loads 16 bytes of x, and no more columns of narrower weights, or the two would not line up.
    RUN: tl.constexpr = min(BLOCK, 128 // x.dtype.element_ty.primitive_bitwidth)
    steps = tl.max_contiguous(tl.arange(0, BLOCK), RUN)[None, :]
    weight += rows[:, None].to(tl.int64) * DEPTH + steps
    # The weights are read one tile ahead, the first while the previous kernel is still running.
    ahead = tl.load(weight, steps < DEPTH, 0.0, eviction_policy="evict_first")
    wait(PDL)
    SUMMED: tl.constexpr = RUN if token_scales is None else 1  # FP8's tiles leave registers to spare
    products = tl.zeros((ROWS, BLOCK // SUMMED), tl.float32)
    squares = tl.zeros((1, BLOCK), tl.float32)
    for start in tl.static_range(0, DEPTH, BLOCK):
        w = ahead
        if start + BLOCK < DEPTH:
            ahead = tl.load(
                weight + start + BLOCK, steps < DEPTH - start - BLOCK, 0.0, eviction_policy="evict_first"
            )
        values = tl.load(x + start + steps, steps < DEPTH - start, 0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + start + steps, steps < DEPTH - start, 0).to(tl.float32)
        products += sum_runs(w.to(tl.float32) * values, SUMMED)
    only = token + tl.arange(0, 1)
    y = rescale(tl.sum(products, 1)[None, :], token_scales, only, row_scales, rows)
    if gain is not None:  # RMSNorm's divisor is one number, so it can come after the product
        y *= tl.rsqrt(tl.sum(squares) / DEPTH + eps)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    finish(y, out + only * WIDTH, only >= 0, block, WIDTH, ACTIVATION, GATED, ADD)


@triton.jit(do_not_specialize=["count"])
def _gemm(
    x, weight, token_scales, row_scales, bias, out, count,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    tokens, block = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    rows = weight_rows(block, WIDTH, ROWS, GATED)
    weight += rows.to(tl.int64) * DEPTH
    LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth  # elements in a cache line
    lines = tl.minimum(LINE * tl.arange(0, 512 // ROWS), DEPTH - 1)  # 64 KiB a program
    prefetch(weight[:, None] + lines[None, :], PDL)
    wait(PDL)
    y = multiply(x + tokens * DEPTH, tokens < count, weight, DEPTH, BLOCK)
    y = rescale(y, token_scales, tl.minimum(tokens, count - 1), row_scales, rows)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    finish(y, out + tokens * WIDTH, tokens < count, block, WIDTH, ACTIVATION, GATED, ADD)
