"""A mixture of experts (MoE) with no sort and no host round trip.

A **pick** is one of a token's experts. Each expert lists its picks; a GEMM's program then finds its expert,
and its piece of that list, from the lists' lengths. One token needs no lists, and takes two GEMVs.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Activation, Experts, Picks
from ..quantized import Quantized
from . import launch
from .gemm import UNSCALED, Tiles, finish, multiply, rescale, weight_rows
from .launch import let_next_start, run, wait
from .quantized import operands

_SUM_BLOCK = 512


def mix_experts(x: Tensor, picks: Picks, experts: Experts, residual: Tensor) -> Tensor:
    (count, hidden), top_k = x.shape, picks.ids.shape[1]
    if count == 1 and isinstance(experts.gate_up, Tensor) and isinstance(experts.down, Tensor):
        return _mix_for_one(x, picks, experts.gate_up, experts.down, experts.activation, residual)
    expert_count = len(experts.down.values if isinstance(experts.down, Quantized) else experts.down)
    lengths, lists = picks.ids.new_empty(expert_count), picks.ids.new_empty(expert_count, count)
    block = 256 if count * top_k <= 512 else 4096
    run(
        _list_picks, (expert_count,), picks.ids, lengths, lists, count, TOP_K=top_k, BLOCK=block,
        num_warps=max(1, block // 512),
    )  # fmt: skip

    tiles = _choose_tiles(count * top_k / expert_count, x.element_size())
    pieces = min(expert_count, count * top_k) + count * top_k // tiles.tokens
    y = x
    for matrix, activation in ((experts.gate_up, experts.activation), (experts.down, None)):
        gated = activation is not None
        source, weight, scales = (
            operands(y, matrix) if isinstance(matrix, Quantized) else (y, matrix, UNSCALED)
        )
        y = x.new_empty(count * top_k, weight.shape[1] // 2 if gated else weight.shape[1])
        run(
            _expert_gemm, (triton.cdiv(weight.shape[1], tiles.rows), pieces),
            source, weight, *scales, y, lengths, lists, count, EXPERTS=expert_count,
            PICKS_PER_ROW=top_k if gated else 1, WIDTH=y.shape[1], DEPTH=weight.shape[2],
            TOKENS=tiles.tokens, ROWS=tiles.rows, BLOCK=tiles.depth, ACTIVATION=activation, GATED=gated,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
    grid = (count, triton.cdiv(hidden, _SUM_BLOCK))
    run(_add_picks, grid, y, picks.weights, residual, TOP_K=top_k, WIDTH=hidden, BLOCK=_SUM_BLOCK)
    return residual


def _choose_tiles(picks_per_expert: float, itemsize: int) -> Tiles:
    if itemsize > 2:
        return Tiles(16, 64, 32, warps=4, stages=2)
    if picks_per_expert <= 8:
        return Tiles(16, 64, 128, warps=4, stages=4)
    if not launch.card().hopper:
        return Tiles(64, 128, 64, warps=4, stages=4)
    return Tiles(64 if picks_per_expert <= 64 else 128, 256, 64, warps=8, stages=4)


def _mix_for_one(
    x: Tensor, picks: Picks, gate_up: Tensor, down: Tensor, activation: Activation, residual: Tensor
) -> Tensor:
    top_k, (_, hidden, width) = picks.ids.shape[1], down.shape
    inner, (up_tiles, down_tiles) = x.new_empty(top_k, width), _choose_gemv_tiles(hidden, width)
    run(
        _up_gemv, (triton.cdiv(2 * width, up_tiles.rows), top_k), x, gate_up, picks.ids, inner, WIDTH=width,
        DEPTH=hidden, ROWS=up_tiles.rows, BLOCK=up_tiles.depth, ACTIVATION=activation,
        num_warps=up_tiles.warps,
    )  # fmt: skip
    run(
        _down_gemv, (triton.cdiv(hidden, down_tiles.rows),), inner, down, *picks, residual, TOP_K=top_k,
        WIDTH=hidden, DEPTH=width, ROWS=down_tiles.rows, BLOCK=down_tiles.depth, num_warps=down_tiles.warps,
    )  # fmt: skip
    return residual


def _choose_gemv_tiles(hidden: int, width: int) -> tuple[Tiles, Tiles]:
    up, down = (min(most, triton.next_power_of_2(depth)) for most, depth in ((2048, hidden), (1024, width)))
    return Tiles(1, 4, up, warps=4, stages=1), Tiles(1, 4, down, warps=4, stages=1)


@triton.jit
def _up_gemv(
    x, weight, ids, out, WIDTH: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    block, pick, steps = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    wait(PDL)
    rows = tl.load(ids + pick).to(tl.int64) * (2 * WIDTH) + weight_rows(block, WIDTH, ROWS, True)
    products = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in tl.static_range(0, DEPTH, BLOCK):
        inside = steps < DEPTH - start
        w = tl.load(weight + rows[:, None] * DEPTH + start + steps, inside, 0, eviction_policy="evict_first")
        products += w.to(tl.float32) * tl.load(x + start + steps, inside, 0).to(tl.float32)
    only = tl.arange(0, 1)
    finish(
        tl.sum(products, 1)[None, :],
        out + pick * WIDTH + only,
        only == 0,
        block,
        WIDTH,
        ACTIVATION,
        True,
        False,
    )


@triton.jit
def _down_gemv(
    inner, weight, ids, shares, residual, TOP_K: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Sums over the picks as it does over the columns."""
    let_next_start(PDL)
    block, steps = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    weight += weight_rows(block, WIDTH, ROWS, False)[:, None] * DEPTH + steps
    wait(PDL)
    products = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, DEPTH, BLOCK):
        inside = steps < DEPTH - start
        for pick in tl.static_range(TOP_K):
            own = weight + tl.load(ids + pick).to(tl.int64) * (WIDTH * DEPTH) + start
            values = tl.load(inner + pick * DEPTH + start + steps, inside, 0).to(tl.float32)
            w = tl.load(own, inside, 0, eviction_policy="evict_first")
            products += w.to(tl.float32) * (values * tl.load(shares + pick))
    only = tl.arange(0, 1)
    finish(tl.sum(products, 1)[None, :], residual + only, only == 0, block, WIDTH, None, False, True)


@triton.jit(do_not_specialize=["count"])
def _list_picks(ids, lengths, lists, count, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    let_next_start(PDL)
    expert, length = tl.program_id(0), 0
    wait(PDL)
    for start in range(0, count * TOP_K, BLOCK):
        picks = start + tl.arange(0, BLOCK)
        own = (tl.load(ids + picks, picks < count * TOP_K, -1) == expert).to(tl.int32)
        tl.store(lists + expert * count + length + tl.cumsum(own, 0) - 1, picks, own > 0)
        length += tl.sum(own)
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["count"])
def _expert_gemm(
    x, weight, token_scales, row_scales, out, lengths, lists, count,
    EXPERTS: tl.constexpr, PICKS_PER_ROW: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    block, piece = tl.program_id(0), tl.program_id(1)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    wait(PDL)
    length = tl.load(lengths + experts, experts < EXPERTS, 0)
    pieces = tl.cdiv(length, TOKENS)
    earlier = tl.cumsum(pieces, 0) <= piece
    expert = tl.sum(earlier.to(tl.int32))
    if expert < EXPERTS:
        places = (piece - tl.sum(tl.where(earlier, pieces, 0))) * TOKENS + tl.arange(0, TOKENS)
        live = places < tl.load(lengths + expert)
        picks = tl.load(lists + expert * count + places, live, 0).to(tl.int64)
        rows = expert.to(tl.int64) * (2 * WIDTH if GATED else WIDTH) + weight_rows(block, WIDTH, ROWS, GATED)
        y = multiply(x + picks // PICKS_PER_ROW * DEPTH, live, weight + rows * DEPTH, DEPTH, BLOCK)
        y = rescale(y, token_scales, picks // PICKS_PER_ROW, row_scales, rows)
        finish(y, out + picks * WIDTH, live, block, WIDTH, ACTIVATION, GATED, False)


@triton.jit
def _add_picks(
    y, shares, residual, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    let_next_start(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    wait(PDL)
    total = tl.load(residual + token * WIDTH + columns, inside, 0).to(tl.float32)
    for nth in tl.static_range(TOP_K):
        pick = token * TOP_K + nth
        total += tl.load(shares + pick) * tl.load(y + pick * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(residual + token * WIDTH + columns, total, inside)
