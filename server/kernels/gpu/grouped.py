"""Chooses the kernels and tiles for a linear layer with a grouped matrix."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..grouped import BITS, Grouped
from ..interface import Activation, Norm
from . import launch, normalization
from .gemm import absorbable
from .grouped_gemm import add_splits, grouped_gemm, widen_grouped
from .grouped_gemv import grouped_gemv
from .launch import run


class Tiles(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    splits: int = 1  # programs that share the depth, where there are too few tiles to occupy the card


def operands(matrix: Grouped) -> tuple[tuple[Tensor | None, ...], dict[str, Any]]:
    """A matrix as a kernel's arguments (codes, scales, zeros, row_scales) and constants."""
    constants = {"CODING": matrix.coding, "GROUP": matrix.group, "STORED": matrix.stored_columns}
    return (matrix.codes, matrix.scales, matrix.zeros, matrix.row_scales), constants


def linear(
    x: Tensor,
    matrix: Grouped,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    gated: bool,
    residual: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """x is in the matrix's stored order."""
    x, norm = absorbable(x, norm)
    (count, depth), width = x.shape, matrix.rows // 2 if gated else matrix.rows
    if out is None:
        out = x.new_empty(count, width) if residual is None else residual
    tiles = choose_tiles(count, matrix, x.element_size())
    weight, layout = operands(matrix)
    ending = {"WIDTH": width, "ACTIVATION": activation, "GATED": gated, "ADD": residual is not None}
    constants = layout | ending | {
        "DEPTH": depth, "ROWS": tiles.rows, "BLOCK": tiles.depth,
        "num_warps": tiles.warps, "num_stages": tiles.stages,
    }  # fmt: skip
    blocks = triton.cdiv(matrix.rows, tiles.rows)
    if tiles.tokens == 1:
        gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        run(grouped_gemv, (blocks,), x, *weight, bias, gain, out, eps, **constants)
        return out
    sums = x.new_empty(tiles.splits, count, matrix.rows, dtype=torch.float32) if tiles.splits > 1 else None
    run(
        grouped_gemm, (triton.cdiv(count, tiles.tokens), blocks, tiles.splits), x, *weight, bias, sums, out,
        count, TOKENS=tiles.tokens, SPLITS=tiles.splits, WGMMA=uses_wgmma(tiles), **constants,
    )  # fmt: skip
    if sums is not None:
        run(
            add_splits, (count, triton.cdiv(matrix.rows, 1024)), sums, matrix.row_scales, bias, out, count,
            SPLITS=tiles.splits, ROWS=1024, **ending,
        )  # fmt: skip
    return out


def uses_wgmma(tiles: Tiles) -> bool:
    """Whether a product may use sm_90's asynchronous matrix instructions."""
    return launch.card().capability == 90 and tiles.tokens >= 16


def in_stored_order(x: Tensor, order: Tensor, norm: Norm | None) -> Tensor:
    return (x if norm is None else normalization.norm(x, norm)).index_select(1, order)


def choose_tiles(count: int, matrix: Grouped, itemsize: int) -> Tiles:
    if count == 1:
        return gemv_tiles(matrix)
    tiles = gemm_tiles(min(triton.next_power_of_2(count), 128), matrix, itemsize)
    if tiles.tokens == 128:
        tiles = _doubled(tiles, count, matrix)
    room = launch.card().multiprocessors * (4 if tiles.tokens <= 8 else 2 if tiles.tokens <= 64 else 1)
    programs, steps = _programs(tiles, count, matrix), triton.cdiv(matrix.stored_columns, tiles.depth)
    splits = [n for n in (2, 4, 8) if steps % n == 0 and n * programs <= room]
    return tiles._replace(splits=max(splits, default=1))


def _doubled(tiles: Tiles, count: int, matrix: Grouped) -> Tiles:
    """Twice the tokens take a program 1.5 times as long, and twice the rows 1.75 times."""
    long, tall = gemm_tiles(256, matrix, itemsize=2), tiles._replace(rows=256, warps=16)
    # Long tiles need more splits to occupy the card, which pay only if each is left deep enough.
    depth_each = _programs(long, count, matrix) * matrix.stored_columns / launch.card().multiprocessors
    if count > 128 and long.depth == tiles.depth and depth_each >= 2048:
        return long
    return tall if 1.75 * _waves(tall, count, matrix) < _waves(tiles, count, matrix) else tiles


def _programs(tiles: Tiles, count: int, matrix: Grouped) -> int:
    return int(triton.cdiv(count, tiles.tokens) * triton.cdiv(matrix.rows, tiles.rows)) * tiles.splits


def _waves(tiles: Tiles, count: int, matrix: Grouped) -> int:
    return int(triton.cdiv(_programs(tiles, count, matrix), launch.card().multiprocessors))


def gemv_tiles(matrix: Grouped) -> Tiles:
    """A warp reads 512 bytes of each row at a time. Fewer warps are for rows that would leave many idle."""
    by_warp, stored = 4096 // BITS[matrix.coding], matrix.stored_columns
    warps = next((n for n in (4, 2) if -stored % (n * by_warp) <= stored // 4), 1)
    if stored > 7 * warps * by_warp:  # The loop is unrolled, and a longer one runs out of registers.
        warps *= 2
    return Tiles(1, 8, warps * by_warp, warps, stages=1)


def gemm_tiles(tokens: int, matrix: Grouped, itemsize: int) -> Tiles:
    """For up to so many tokens in a tile, which is a power of two."""
    card = launch.card()
    if itemsize > 2:
        return Tiles(8, 64, 64, warps=4, stages=2)
    if tokens <= 16:
        tiles = Tiles(max(tokens, 8), 128, 256, warps=8 if tokens == 16 and card.hopper else 4, stages=3)
    elif card.hopper:
        tiles = Tiles(tokens, 128, 128, warps=8, stages=4 if tokens <= 64 else 3)
    else:
        tiles = Tiles(min(tokens, 64), 128, 64, warps=4, stages=4)
    tables = sum(table.itemsize for table in (matrix.scales, matrix.zeros) if table is not None)
    inputs, weights = tiles.tokens * itemsize, tiles.rows * (2 * BITS[matrix.coding] + tables) / 16
    if tiles.depth * (tiles.stages * inputs + (tiles.stages - 1) * weights) > card.shared_memory:
        return tiles._replace(depth=tiles.depth // 2, stages=4)
    return tiles


def is_worth_widening(count: int, matrix: Grouped, itemsize: int) -> bool:
    """Whether cuBLAS gains more than it costs to write the matrix out in 16 bits."""
    if not 512 < count <= 1024:
        return count > 512
    # In between, our longest tiles win unless their waves leave much of the card idle.
    tiles = choose_tiles(count, matrix, itemsize)
    room = _waves(tiles, count, matrix) * launch.card().multiprocessors * tiles.tokens * tiles.rows
    return tiles.tokens < 256 or count * matrix.rows * tiles.splits < 0.7 * room


def widen(matrix: Grouped, depth: int, dtype: torch.dtype) -> Tensor:
    """The first `depth` stored columns."""
    out = matrix.codes.new_empty(matrix.rows, depth, dtype=dtype)
    weight, layout = operands(matrix)
    grid = (triton.cdiv(depth, 1024), triton.cdiv(matrix.rows, 8))
    run(widen_grouped, grid, *weight, out, HEIGHT=matrix.rows, DEPTH=depth, ROWS=8, BLOCK=1024, **layout)
    return out
