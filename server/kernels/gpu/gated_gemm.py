"""A feed-forward block's first product and its gate, for many tokens, from sm_90 on.

cuBLAS multiplies as fast, but writes both halves out for another kernel to read back.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Activation
from . import launch
from .activation import activate
from .gemm import UNSCALED, Scales, rescale
from .launch import Tiled, let_next_start, run, wait

_TOKENS, _COLUMNS, _BLOCK_BYTES = 128, 128, 128
LEAST_TOKENS = 2 * _TOKENS  # Below this, too much of the last tile is padding.
_BAND = 16  # token tiles that cross the weight together, and so share it in L2


def supports(weight: Tensor, result: torch.dtype) -> bool:
    """The copy engine needs rows of whole 16-byte units, in the weight and in the result."""
    return launch.card().hopper and result.itemsize == 2 and len(weight) % 16 == weight[0].nbytes % 16 == 0


def gated_gemm(
    x: Tensor, weight: Tensor, activation: Activation, result: torch.dtype, scales: Scales = UNSCALED
) -> Tensor:
    (count, depth), width, block = x.shape, len(weight) // 2, _BLOCK_BYTES // x.element_size()
    out = x.new_empty(count, width, dtype=result)
    programs = min(launch.card().multiprocessors, triton.cdiv(count, _TOKENS) * triton.cdiv(width, _COLUMNS))
    run(
        _gated_gemm, (programs,), Tiled(x, (_TOKENS, block)),
        Tiled(weight.view(2, width, depth), (2, _COLUMNS, block)), *scales, Tiled(out, (_TOKENS, _COLUMNS)),
        count, WIDTH=width, DEPTH=depth, TOKENS=_TOKENS, COLUMNS=_COLUMNS, BLOCK=block, BAND=_BAND,
        ACTIVATION=activation, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _gated_gemm(
    x, weight, token_scales, row_scales, out, count,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, BAND: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    down, across = tl.cdiv(count, TOKENS), tl.cdiv(WIDTH, COLUMNS)
    wait(PDL)
    # Flattened, so that the next tile's loads are under way while this one is activated and stored.
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        top, within = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - top, BAND)
        token, column = (top + within % height) * TOKENS, within // height * COLUMNS
        y = tl.zeros((TOKENS, 2 * COLUMNS), tl.float32)
        for start in range(0, DEPTH, BLOCK):
            both = weight.load([0, column, start]).reshape(2 * COLUMNS, BLOCK)
            y = tl.dot(x.load([token, start]), both.T, y)
        gate, up = tl.split(tl.permute(tl.reshape(y, (TOKENS, 2, COLUMNS)), (0, 2, 1)))
        tokens = tl.minimum(token + tl.arange(0, TOKENS), count - 1)
        rows = tl.minimum(column + tl.arange(0, COLUMNS), WIDTH - 1)
        gate = rescale(gate, token_scales, tokens, row_scales, rows)
        up = rescale(up, token_scales, tokens, row_scales, rows + WIDTH)
        out.store([token, column], (activate(gate, ACTIVATION) * up).to(out.dtype))
