"""A feed-forward block's first product and its gate, for many tokens, from sm_90 on.

cuBLAS multiplies as fast, but writes both halves out for another kernel to read back.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Activation
from . import launch
from .activation import activate
from .launch import Tiled, let_next_start, run, wait

_TOKENS, _COLUMNS, _BLOCK = 128, 128, 64
_BAND = 16  # token tiles that cross the weight together, and so share it in L2


def supports(weight: Tensor) -> bool:
    """The copy engine needs rows of whole 16-byte units, in the weight and in the result."""
    rows, depth = weight.shape
    return launch.card().hopper and weight.element_size() == 2 and rows % 16 == depth % 8 == 0


def gated_product(x: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    (count, depth), width = x.shape, len(weight) // 2
    out = x.new_empty(count, width)
    programs = min(launch.card().multiprocessors, triton.cdiv(count, _TOKENS) * triton.cdiv(width, _COLUMNS))
    run(
        _gated_product, (programs,), Tiled(x, (_TOKENS, _BLOCK)),
        Tiled(weight.view(2, width, depth), (2, _COLUMNS, _BLOCK)), Tiled(out, (_TOKENS, _COLUMNS)), count,
        WIDTH=width, DEPTH=depth, TOKENS=_TOKENS, COLUMNS=_COLUMNS, BLOCK=_BLOCK, BAND=_BAND,
        ACTIVATION=activation, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _gated_product(
    x, weight, out, count,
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
        out.store([token, column], (activate(gate, ACTIVATION) * up).to(out.dtype))
