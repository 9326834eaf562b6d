"""The matrix product for 2 to 16 tokens, with the bias, the activation and the residual in the same kernel.

A tile has so few rows that a matrix makes several programs for each multiprocessor, and the card stays
evenly loaded. That leaves no rows to share out among a program's warps, so each takes a slice of the depth.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Activation, Norm
from .gemm import Tiles, absorbable, finish, weight_rows
from .launch import let_next_start, prefetch, run, wait


def skinny_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    tiles: Tiles,
    norm: Norm | None,
    activation: Activation | None,
    add: bool,
) -> Tensor:
    """Fills `out`, or adds to it. The product is gated if `out` is half as wide as the weight is tall."""
    (count, depth), width = x.shape, out.shape[1]
    # The gain multiplies x before the norm has divided it, which could overflow in float16.
    x, norm = absorbable(x, norm, most_tokens=8 if x.dtype == torch.bfloat16 else 0)
    gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    run(
        _skinny_gemm, (triton.cdiv(len(weight), tiles.rows),), x, weight, bias, gain, out, eps, count,
        WIDTH=width, DEPTH=depth, TOKENS=tiles.tokens, ROWS=tiles.rows, BLOCK=tiles.depth, SLICES=tiles.warps,
        ACTIVATION=activation, GATED=width < len(weight), ADD=add,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _skinny_gemm(
    x, weight, bias, gain, out, eps, count,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    SLICES: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    block, tokens = tl.program_id(0), tl.arange(0, TOKENS)
    rows, live = weight_rows(block, WIDTH, ROWS, GATED), tokens < count
    weight += rows.to(tl.int64) * DEPTH
    lines = tl.minimum(64 * tl.arange(0, 16), DEPTH - 1)  # 2 KiB of each row; more would crowd L2
    prefetch(weight[:, None] + lines[None, :], PDL)
    wait(PDL)
    out += tokens * WIDTH
    if ADD:  # The residual arrives while the loop runs.
        residual = tl.load(out[:, None] + rows[None, :], live[:, None], 0)

    SLICE: tl.constexpr = BLOCK // SLICES
    steps = tl.arange(0, SLICES)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]
    w_tile, x_tile = weight[None, :, None] + steps, x + tokens[None, :, None] * DEPTH + steps
    sums = tl.zeros((SLICES, ROWS, TOKENS), tl.float32)
    gram = tl.zeros((SLICES, TOKENS, TOKENS), tl.float32)  # its diagonal has each token's sum of squares
    for start in range(0, DEPTH, BLOCK):
        inside = steps < (BLOCK if DEPTH % BLOCK == 0 else DEPTH - start)
        w = tl.load(w_tile + start, inside, 0.0)
        values = tl.load(x_tile + start, live[None, :, None] & inside, 0.0)
        if gain is not None:
            gram = tl.dot(values, tl.permute(values, (0, 2, 1)), gram)
            gains = tl.load(gain + start + steps, inside, 0.0).to(tl.float32)
            values = (values.to(tl.float32) * gains).to(w.dtype)
        sums = tl.dot(w, tl.permute(values, (0, 2, 1)), sums)

    y = tl.sum(sums, 0).T
    if gain is not None:  # RMSNorm's divisor is one number for each token, so it can come after the product
        squares = tl.sum(tl.where(tokens[:, None] == tokens[None, :], tl.sum(gram, 0), 0), 1)
        y *= tl.rsqrt(squares / DEPTH + eps)[:, None]
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if ADD:
        y += residual.to(tl.float32)
    finish(y, out, live, block, WIDTH, ACTIVATION, GATED, ADD=False)
