"""A mixture of experts with no sort and no host round trip.

A **pick** is one of a token's top_k choices. Routing appends each pick to its expert's list; a product's
program then finds its expert, and its piece of that list, from the lists' lengths.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Experts
from ..quantized import Quantized
from . import launch
from .gemm import UNSCALED, Tiles, finish, multiply, rescale, weight_rows
from .launch import let_next_start, run, wait
from .quantized import operands

_SUM_BLOCK = 512


def mix_experts(x: Tensor, router_logits: Tensor, experts: Experts, residual: Tensor) -> Tensor:
    count, hidden = x.shape
    expert_count, top_k = router_logits.shape[1], experts.top_k
    lengths = x.new_zeros(expert_count, dtype=torch.int32)
    lists = lengths.new_empty(expert_count, count)
    shares = x.new_empty(count * top_k, dtype=torch.float32)
    run(
        _route, (count,), router_logits, lengths, lists, shares, count,
        EXPERTS=expert_count, TOP_K=top_k, RENORMALIZE=experts.renormalize, num_warps=1,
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
    run(_add_picks, grid, y, shares, residual, TOP_K=top_k, WIDTH=hidden, BLOCK=_SUM_BLOCK)
    return residual


def _choose_tiles(picks_per_expert: float, itemsize: int) -> Tiles:
    if itemsize > 2:
        return Tiles(16, 64, 32, warps=4, stages=2)
    if picks_per_expert <= 8:
        return Tiles(16, 64, 128, warps=4, stages=4)
    if not launch.card().hopper:
        return Tiles(64, 128, 64, warps=4, stages=4)
    return Tiles(64 if picks_per_expert <= 64 else 128, 256, 64, warps=8, stages=4)


@triton.jit(do_not_specialize=["count"])
def _route(
    router_logits, lengths, lists, shares, count,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    token, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    wait(PDL)
    logits = tl.load(router_logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(
        tl.float32
    )
    odds = tl.exp(logits - tl.max(logits))
    # Padding may be NaN. It must still pick TOP_K different experts that exist.
    left = tl.where(experts < EXPERTS, tl.where(odds >= 0, odds, 0), -1)
    rank = tl.full(experts.shape, -1, tl.int32)
    for nth in tl.static_range(TOP_K):
        best = experts == tl.argmax(left, 0)
        rank, left = tl.where(best, nth, rank), tl.where(best, -1, left)
    chosen, pick = rank >= 0, token * TOP_K + rank
    tl.store(shares + pick, odds / tl.sum(tl.where(chosen, odds, 0) if RENORMALIZE else odds), chosen)
    place = tl.atomic_add(lengths + experts, 1, chosen, sem="relaxed")
    tl.store(lists + experts * count + place, pick, chosen)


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
