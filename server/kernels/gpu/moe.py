"""A mixture of experts (MoE) with no sort and no host round trip.

A **pick** is one of a token's experts. Each expert lists its picks; a GEMM's program then finds its expert,
and its piece of that list, from the lists' lengths. One token needs no lists, and takes two GEMVs.
"""

from collections.abc import Callable
from functools import cache, partial

import triton
import triton.language as tl
from torch import Tensor

from ..grouped import BITS, Grouped
from ..interface import Activation, Experts, Picks
from ..quantized import Joined, Matrix, Quantized
from . import grouped, launch, quantized
from .dequantize import fields
from .gemm import UNSCALED, Tiles, finish, multiply, rescale, sum_runs, weight_rows
from .grouped_gemm import finish_rows, multiply_grouped, tile_rows
from .grouped_gemv import multiply_one
from .launch import let_next_start, run, wait

_SUM_BLOCK = 512
_UP, _DOWN = Tiles(1, 4, 2048, warps=4, stages=1), Tiles(1, 8, 2048, warps=8, stages=2)  # for one token


def mix_experts(x: Tensor, picks: Picks, experts: Experts, residual: Tensor) -> Tensor:
    (count, hidden), top_k = x.shape, picks.ids.shape[1]
    if count == 1 and isinstance(experts.gate_up, Tensor) and isinstance(experts.down, Tensor):
        return _mix_for_one(x, picks, experts, residual)
    lists = cache(partial(_listed, picks.ids, len(experts.down)))  # unless every product is a GEMV
    y = x
    for matrix, bias, activation in (
        (experts.gate_up, experts.gate_up_bias, experts.activation),
        (experts.down, experts.down_bias, None),
    ):
        parts = matrix.parts if isinstance(matrix, Joined) else (matrix,)
        rows = _rows(parts[0])
        source, y, first = y, x.new_empty(count * top_k, rows if activation is None else rows // 2), 0
        for part in parts:
            _multiply_picks(
                source, part, bias if bias is None else bias[first:], first, y, picks.ids, lists, activation
            )
            first += len(part)
    grid = (count, triton.cdiv(hidden, _SUM_BLOCK))
    run(_add_picks, grid, y, picks.weights, residual, TOP_K=top_k, WIDTH=hidden, BLOCK=_SUM_BLOCK)
    return residual


def _rows(matrix: Matrix) -> int:
    assert not isinstance(matrix, Joined)
    if isinstance(matrix, Grouped):
        return matrix.rows
    return (matrix.values if isinstance(matrix, Quantized) else matrix).shape[1]


def _listed(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The length of each expert's list of picks, and the lists."""
    (count, top_k), block = ids.shape, 256 if ids.numel() <= 512 else 4096
    lengths, lists = ids.new_empty(experts), ids.new_empty(experts, count)
    run(
        _list_picks, (experts,), ids, lengths, lists, count, TOP_K=top_k, BLOCK=block,
        num_warps=max(1, block // 512),
    )  # fmt: skip
    return lengths, lists


def _multiply_picks(
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    first: int,
    out: Tensor,
    ids: Tensor,
    listed: Callable[[], tuple[Tensor, Tensor]],
    activation: Activation | None,
) -> None:
    """Fills out's rows for the picks of this matrix's experts, which are numbered from `first`."""
    assert not isinstance(matrix, Joined)
    (count, top_k), gated, rows = ids.shape, activation is not None, _rows(matrix)
    constants = {
        "EXPERTS": len(matrix), "PICKS_PER_ROW": top_k if gated else 1, "WIDTH": out.shape[1],
        "DEPTH": x.shape[1], "ACTIVATION": activation, "GATED": gated,
    }  # fmt: skip
    if isinstance(matrix, Grouped) and count == 1 and matrix.order is None:
        (weight, layout), gemv = grouped.operands(matrix), grouped.gemv_tiles(matrix)
        run(
            _grouped_expert_gemv, (triton.cdiv(rows, gemv.rows), top_k), x, *weight, bias, out, ids,
            FIRST=first, ROWS=gemv.rows, BLOCK=gemv.depth, num_warps=gemv.warps, **layout, **constants,
        )  # fmt: skip
        return
    lengths, lists = listed()
    picks_per_expert = count * top_k / len(lengths)
    tiles: Tiles | grouped.Tiles
    if isinstance(matrix, Grouped):
        tiles = _choose_grouped_tiles(triton.next_power_of_2(count) * top_k / len(lengths), matrix, x)
        weight, layout = grouped.operands(matrix)
        kernel, operands = _grouped_expert_gemm, (x, *weight, matrix.order)
        constants |= layout | {"WGMMA": grouped.uses_wgmma(tiles), "HALVINGS": 2 * (tiles.tokens > 64)}
    else:
        tiles = _choose_tiles(picks_per_expert, x.element_size())
        source, values, scales = (
            quantized.operands(x, matrix) if isinstance(matrix, Quantized) else (x, matrix, UNSCALED)
        )
        kernel, operands = _expert_gemm, (source, values, *scales)
    pieces = min(len(matrix), count * top_k) + count * min(len(matrix), top_k) // tiles.tokens
    run(
        kernel, (triton.cdiv(rows, tiles.rows), pieces), *operands, bias, out, lengths, lists, count,
        FIRST=first, TOKENS=tiles.tokens, ROWS=tiles.rows, BLOCK=tiles.depth, num_warps=tiles.warps,
        num_stages=tiles.stages, **constants,
    )  # fmt: skip


def _choose_grouped_tiles(picks_per_expert: float, matrix: Grouped, x: Tensor) -> grouped.Tiles:
    """Twice the average, so that most experts' weights are dequantized once."""
    tokens = triton.next_power_of_2(int(2 * picks_per_expert))
    tiles = grouped.gemm_tiles(min(tokens, 256), matrix, x.element_size())
    if not launch.card().hopper or x.element_size() > 2 or tiles.tokens not in (8, 16, 128):
        return tiles
    # Narrow tiles even out the experts' unequal work, and a deep one reads memory in longer runs.
    deep = tiles.tokens == 8 and BITS[matrix.coding] == 4 and matrix.stored_columns >= 2048
    return tiles._replace(rows=64, warps=4, depth=512 if deep else tiles.depth)


def _choose_tiles(picks_per_expert: float, itemsize: int) -> Tiles:
    if itemsize > 2:
        return Tiles(16, 64, 32, warps=4, stages=2)
    if picks_per_expert <= 8:
        return Tiles(16, 64, 128, warps=4, stages=4)
    if picks_per_expert <= 16:
        return Tiles(32, 64, 128, warps=4, stages=4)
    if not launch.card().hopper:
        return Tiles(64, 128, 64, warps=4, stages=4)
    if picks_per_expert <= 64:
        return Tiles(64, 128, 64, warps=4, stages=3)
    return Tiles(128, 256, 64, warps=8, stages=4)


def _mix_for_one(x: Tensor, picks: Picks, experts: Experts, residual: Tensor) -> Tensor:
    gate_up, down = experts.gate_up, experts.down
    assert isinstance(down, Tensor)
    top_k, (_, hidden, width) = picks.ids.shape[1], down.shape
    inner = x.new_empty(top_k, width)
    run(
        _up_gemv, (triton.cdiv(2 * width, _UP.rows), top_k), x, gate_up, experts.gate_up_bias, picks.ids,
        inner, WIDTH=width, DEPTH=hidden, ROWS=_UP.rows, BLOCK=min(_UP.depth, triton.next_power_of_2(hidden)),
        ACTIVATION=experts.activation, num_warps=_UP.warps,
    )  # fmt: skip
    run(
        _down_gemv, (triton.cdiv(hidden, _DOWN.rows),), inner, down, experts.down_bias, *picks, residual,
        TOP_K=top_k, WIDTH=hidden, DEPTH=width, ROWS=_DOWN.rows, BLOCK=_DOWN.depth, AHEAD=_DOWN.stages,
        num_warps=_DOWN.warps,
    )  # fmt: skip
    return residual


@triton.jit
def _up_gemv(
    x, weight, bias, ids, out, WIDTH: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    block, pick, steps = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    wait(PDL)
    let_next_start(PDL)  # only now, so that `_down_gemv` may read the ids before it waits
    rows = tl.load(ids + pick).to(tl.int64) * (2 * WIDTH) + weight_rows(block, WIDTH, ROWS, True)
    products = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in tl.static_range(0, DEPTH, BLOCK):
        inside = steps < DEPTH - start
        w = tl.load(weight + rows[:, None] * DEPTH + start + steps, inside, 0, eviction_policy="evict_first")
        products += w.to(tl.float32) * tl.load(x + start + steps, inside, 0).to(tl.float32)
    only, y = tl.arange(0, 1), tl.sum(products, 1)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    finish(y[None, :], out + pick * WIDTH + only, only == 0, block, WIDTH, ACTIVATION, True, False)


@triton.jit
def _by_column(of_picks, START: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, DEPTH: tl.constexpr):
    """[1, BLOCK]: the entry of each column's pick. A gather would pass through shared memory."""
    columns = START + tl.arange(0, BLOCK)[None, :]
    found = tl.zeros((1, BLOCK), of_picks.dtype.element_ty)
    for pick in tl.static_range(START // DEPTH, min(TOP_K, (START + BLOCK - 1) // DEPTH + 1)):
        found = tl.where(columns < pick * DEPTH, found, tl.load(of_picks + pick, cache_modifier=".cg"))
    return found


@triton.jit
def _load_picked(
    w_rows, ids, START: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile of the picked experts' matrices, laid side by side."""
    columns = START + tl.arange(0, BLOCK)[None, :]
    at = _by_column(ids, START, BLOCK, TOP_K, DEPTH).to(tl.int64) * (WIDTH * DEPTH) + columns % DEPTH
    return tl.load(w_rows + at, columns < TOP_K * DEPTH, 0, eviction_policy="evict_first")


@triton.jit
def _down_gemv(
    inner, weight, bias, ids, shares, residual, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Sums over the picks as it does over the columns. It reads AHEAD tiles while `_up_gemv` still runs."""
    let_next_start(PDL)
    block, steps = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    weight += weight_rows(block, WIDTH, ROWS, False)[:, None] * DEPTH
    tiles = ()
    for start in tl.static_range(0, min(AHEAD * BLOCK, TOP_K * DEPTH), BLOCK):
        tiles += (_load_picked(weight, ids, start, BLOCK, TOP_K, WIDTH, DEPTH),)  # type: ignore[assignment]
    wait(PDL)
    products = tl.zeros((ROWS, BLOCK // 8), tl.float32)
    for start in tl.static_range(0, TOP_K * DEPTH, BLOCK):
        values = tl.load(inner + start + steps, start + steps < TOP_K * DEPTH, 0).to(tl.float32)
        values *= _by_column(shares, start, BLOCK, TOP_K, DEPTH)
        products += sum_runs(tiles[start // BLOCK].to(tl.float32) * values, 8)
        if start + AHEAD * BLOCK < TOP_K * DEPTH:
            later = _load_picked(weight, ids, start + AHEAD * BLOCK, BLOCK, TOP_K, WIDTH, DEPTH)
            tiles += (later,)
    only, y = tl.arange(0, 1), tl.sum(products, 1)
    if bias is not None:
        bias += weight_rows(block, WIDTH, ROWS, False)
        for pick in tl.static_range(TOP_K):
            y += tl.load(bias + tl.load(ids + pick) * WIDTH).to(tl.float32) * tl.load(shares + pick)
    finish(y[None, :], residual + only, only == 0, block, WIDTH, None, False, True)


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


@triton.jit
def _find_piece(lengths, EXPERTS: tl.constexpr, TOKENS: tl.constexpr):
    """This program's expert, or EXPERTS or more if it has none, and its first place in that expert's list."""
    piece, experts = tl.program_id(1), tl.arange(0, triton.next_power_of_2(EXPERTS))
    pieces = tl.cdiv(tl.load(lengths + experts, experts < EXPERTS, 0), TOKENS)
    earlier = tl.cumsum(pieces, 0) <= piece
    return tl.sum(earlier.to(tl.int32)), (piece - tl.sum(tl.where(earlier, pieces, 0))) * TOKENS


@triton.jit(do_not_specialize=["count"])
def _expert_gemm(
    x, weight, token_scales, row_scales, bias, out, lengths, lists, count, FIRST: tl.constexpr,
    EXPERTS: tl.constexpr, PICKS_PER_ROW: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    block = tl.program_id(0)
    wait(PDL)
    expert, first = _find_piece(lengths + FIRST, EXPERTS, TOKENS)
    if expert < EXPERTS:
        places = first + tl.arange(0, TOKENS)
        live = places < tl.load(lengths + FIRST + expert)
        picks = tl.load(lists + (FIRST + expert) * count + places, live, 0).to(tl.int64)
        rows = expert.to(tl.int64) * (2 * WIDTH if GATED else WIDTH) + weight_rows(block, WIDTH, ROWS, GATED)
        y = multiply(x + picks // PICKS_PER_ROW * DEPTH, live, weight + rows * DEPTH, DEPTH, BLOCK)
        y = rescale(y, token_scales, picks // PICKS_PER_ROW, row_scales, rows)
        if bias is not None:
            y += tl.load(bias + rows).to(tl.float32)[None, :]
        finish(y, out + picks * WIDTH, live, block, WIDTH, ACTIVATION, GATED, False)


@triton.jit(do_not_specialize=["count"])
def _grouped_expert_gemm(
    x, codes, scales, zeros, row_scales, order, bias, out, lengths, lists, count, FIRST: tl.constexpr,
    EXPERTS: tl.constexpr, PICKS_PER_ROW: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    STORED: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, WGMMA: tl.constexpr, HALVINGS: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    HEIGHT: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    TABLE: tl.constexpr = (STORED + GROUP - 1) // GROUP * HEIGHT
    block = tl.program_id(0)
    wait(PDL)
    expert, first = _find_piece(lengths + FIRST, EXPERTS, TOKENS)
    left, nth = tl.load(lengths + FIRST + expert, expert < EXPERTS, 0) - first, expert.to(tl.int64)
    # Lists differ in length, and a piece takes the smallest tile that holds it.
    for halved in tl.static_range(HALVINGS + 1):
        holds = (halved == 0) | (left <= TOKENS >> halved)
        if holds & (left > (0 if halved == HALVINGS else TOKENS >> halved + 1)):
            places, rows = tl.arange(0, TOKENS >> halved), tile_rows(block, WIDTH, ROWS, GATED)
            live = places < left
            picks = tl.load(lists + (FIRST + expert) * count + first + places, live, 0).to(tl.int64)
            y = multiply_grouped(
                x + picks // PICKS_PER_ROW * DEPTH, live, order if order is None else order + nth * STORED,
                codes + nth * (HEIGHT * STORED // fields(CODING)),
                scales if scales is None else scales + nth * TABLE,
                zeros if zeros is None else zeros + nth * TABLE,
                rows, 0, (STORED + BLOCK - 1) // BLOCK, HEIGHT, DEPTH, STORED, GROUP, CODING, BLOCK, WGMMA,
            )  # fmt: skip
            finish_rows(
                y, rows + nth * HEIGHT, row_scales, bias, out + picks * WIDTH, live, block,
                WIDTH, ACTIVATION, GATED, False,
            )  # fmt: skip


@triton.jit
def _grouped_expert_gemv(
    x, codes, scales, zeros, row_scales, bias, out, ids, FIRST: tl.constexpr, EXPERTS: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, STORED: tl.constexpr,
    GROUP: tl.constexpr, CODING: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    HEIGHT: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    TABLE: tl.constexpr = (STORED + GROUP - 1) // GROUP * HEIGHT
    block, pick, only = tl.program_id(0), tl.program_id(1), tl.arange(0, 1)
    wait(PDL)
    nth = tl.load(ids + pick).to(tl.int64) - FIRST
    if (nth >= 0) & (nth < EXPERTS):
        rows = tile_rows(block, WIDTH, ROWS, GATED)
        y = multiply_one(
            x + pick // PICKS_PER_ROW * DEPTH, None, 0.0, codes + nth * (HEIGHT * STORED // fields(CODING)),
            scales if scales is None else scales + nth * TABLE,
            zeros if zeros is None else zeros + nth * TABLE,
            rows, HEIGHT, DEPTH, STORED, GROUP, CODING, BLOCK, False,
        )  # fmt: skip
        finish_rows(
            y, rows + nth * HEIGHT, row_scales, bias, out + pick * WIDTH + only, only == 0, block,
            WIDTH, ACTIVATION, GATED, False,
        )  # fmt: skip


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
