"""Linear layers.

A few tokens only wait for the weights to arrive. Our kernels read them faster than cuBLAS does, and absorb
the activation, the residual and, for one token, the norm. Many tokens go to cuBLAS or gated_product.py.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Activation, Norm
from . import gated_product, launch, normalization
from .activation import activate, activate_rows
from .launch import let_next_start, prefetch, run, wait


class Tiles(NamedTuple):
    tokens: int
    rows: int  # of the weight; when gated, gate and up rows alternate
    depth: int
    warps: int
    stages: int


def prepare(weight: Tensor) -> Tensor:
    return weight


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    count, depth = x.shape
    if norm is not None and (count > 1 or norm.centered or norm.bias is not None):
        x, norm = normalization.norm(x, norm), None
    tiles = choose_tiles(count, len(weight), depth, x.element_size(), activation is not None)
    if tiles is None:
        if activation is not None and gated and bias is None and gated_product.supports(weight):
            return gated_product.gated_product(x, weight, activation)
        return _through_cublas(x, weight, bias, activation, gated, residual, out)

    width = len(weight) // 2 if gated else len(weight)
    if out is None:
        out = x.new_empty(count, width) if residual is None else residual
    constants = {
        "WIDTH": width, "DEPTH": depth, "ROWS": tiles.rows, "BLOCK": tiles.depth,
        "ACTIVATION": activation, "GATED": gated, "ADD": residual is not None,
        "num_warps": tiles.warps, "num_stages": tiles.stages,
    }  # fmt: skip
    grid = (triton.cdiv(len(weight), tiles.rows),)
    if count == 1:
        gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        run(_matrix_vector, grid, x, weight, bias, gain, out, eps, **constants)
    else:
        run(_matrix_matrix, grid, x, weight, bias, out, count, TOKENS=tiles.tokens, **constants)
    return out


def choose_tiles(count: int, rows: int, depth: int, itemsize: int, activated: bool) -> Tiles | None:
    """One tile holds all the tokens. None is for products that are not bound by reading their weights."""
    card = launch.card()
    if count == 1:
        return Tiles(1, 4, min(2048, triton.next_power_of_2(depth)), warps=4, stages=1)
    if itemsize > 2 or rows < 24 * card.multiprocessors:  # the latter: too few tiles to occupy the card
        return None
    if count <= 16:
        return Tiles(16, 32, 256, warps=4, stages=6 if card.shared_memory >= 160 << 10 else 4)
    # From here cuBLAS reads the weights as fast, and all that is left to save is the activation's kernel.
    if not (activated and card.hopper) or count > 128:
        return None
    return Tiles(64, 128, 128, warps=4, stages=4) if count <= 64 else Tiles(128, 128, 64, warps=8, stages=6)


def _through_cublas(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    gated: bool,
    residual: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    if residual is not None:
        residual.addmm_(x, weight.T)
        return residual if bias is None else residual.add_(bias)
    y = torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
    return y if activation is None else activate_rows(y, activation, gated)


@triton.jit
def weight_rows(block, WIDTH: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr):
    """A tile's rows of the weight. Those past its end repeat earlier ones, so that loads need no mask."""
    rows = block * ROWS + tl.arange(0, ROWS)
    return rows // 2 % WIDTH + rows % 2 * WIDTH if GATED else rows % WIDTH


@triton.jit
def multiply(x_rows, w_rows, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """From pointers to the starts of M input rows and N weight rows, their [M, N] product in float32."""
    steps = tl.arange(0, BLOCK)
    x_tile, w_tile = x_rows[:, None] + steps[None, :], w_rows[None, :] + steps[:, None]
    y = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    for start in range(0, DEPTH, BLOCK):
        if DEPTH % BLOCK == 0:
            x, w = tl.load(x_tile + start), tl.load(w_tile + start)
        else:
            inside = steps < DEPTH - start
            x, w = tl.load(x_tile + start, inside[None, :], 0), tl.load(w_tile + start, inside[:, None], 0)
        y = tl.dot(x, w, y, input_precision="tf32x3")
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
        result = activate(gate, ACTIVATION) * up
    else:
        result = activate(y, ACTIVATION)
    columns = block * result.shape[1] + tl.arange(0, result.shape[1])
    out, inside = out_rows[:, None] + columns[None, :], live[:, None] & (columns < WIDTH)[None, :]
    if ADD:
        result += tl.load(out, inside, 0).to(tl.float32)
    tl.store(out, result, inside)


@triton.jit
def _matrix_vector(
    x, weight, bias, gain, out, eps,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    block = tl.program_id(0)
    rows = weight_rows(block, WIDTH, ROWS, GATED)
    steps = tl.arange(0, BLOCK)[None, :]
    weight += rows[:, None].to(tl.int64) * DEPTH + steps
    # The weights are read one tile ahead, the first while the previous kernel is still running.
    ahead = tl.load(weight, steps < DEPTH, 0, eviction_policy="evict_first")
    wait(PDL)
    products = tl.zeros((ROWS, BLOCK), tl.float32)
    squares = tl.zeros((1, BLOCK), tl.float32)
    for start in tl.static_range(0, DEPTH, BLOCK):
        w = ahead
        if start + BLOCK < DEPTH:
            ahead = tl.load(
                weight + start + BLOCK, steps < DEPTH - start - BLOCK, 0, eviction_policy="evict_first"
            )
        values = tl.load(x + start + steps, steps < DEPTH - start, 0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + start + steps, steps < DEPTH - start, 0).to(tl.float32)
        products += w.to(tl.float32) * values
    y = tl.sum(products, 1)
    if gain is not None:  # RMSNorm's divisor is one number, so it can come after the product
        y *= tl.rsqrt(tl.sum(squares) / DEPTH + eps)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    only = tl.arange(0, 1)
    finish(y[None, :], out + only, only == 0, block, WIDTH, ACTIVATION, GATED, ADD)


@triton.jit(do_not_specialize=["count"])
def _matrix_matrix(
    x, weight, bias, out, count,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    block, tokens = tl.program_id(0), tl.arange(0, TOKENS)
    rows = weight_rows(block, WIDTH, ROWS, GATED)
    weight += rows.to(tl.int64) * DEPTH
    lines = tl.minimum(64 * tl.arange(0, 512 // ROWS), DEPTH - 1)  # 64 KiB a program, in lines of 128 bytes
    prefetch(weight[:, None] + lines[None, :], PDL)
    wait(PDL)
    y = multiply(x + tl.minimum(tokens, count - 1) * DEPTH, weight, DEPTH, BLOCK)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    finish(y, out + tokens * WIDTH, tokens < count, block, WIDTH, ACTIVATION, GATED, ADD)
