"""LoRA for a batch of mixed adapters: one kernel shrinks the inputs to their ranks, and one expands those.

The host sorts the tokens by adapter, and cuts them into tiles. The packed form is: the number of tiles, the
tokens in that order, then each tile's adapter, first place in that order, and number of tokens.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import RANK_STEP, Activation, Ints, Lora
from .activation import activate, gated_half
from .gemm import multiply
from .launch import let_next_start, prefetch, run, wait

_STEP = tl.constexpr(RANK_STEP)
_RANK_PROGRAMS = 3  # queries, keys and values each have a step of ranks, at the usual rank


def _tile_tokens(size: int) -> int:
    return 16 if size <= 256 else 64


def _most_tiles(size: int, adapters: int) -> int:
    return min(size, size // _tile_tokens(size) + adapters + 1)


def packed_adapters_limit(size: int, adapters: int) -> int:
    return 1 + size + 3 * _most_tiles(size, adapters)


def pack_adapters(adapters: Ints, size: int) -> Ints:
    step, order = _tile_tokens(size), np.zeros(size, np.int32)
    order[: len(adapters)] = adapters.argsort(kind="stable")
    counts = np.bincount(adapters + 1)
    tiles = [
        (adapter, first, min(step, end - first))
        for adapter, (count, end) in enumerate(
            zip(counts.tolist(), counts.cumsum().tolist(), strict=True), -1
        )
        for first in range(end - count, end, step)
    ]
    return np.concatenate(([len(tiles)], order, np.ravel(tiles)), dtype=np.int32)


def choose_splits(size: int, depth: int) -> int:
    """A tile's product is tiny, so programs share its depth."""
    most = 8 if size <= 256 else 2 if size <= 2048 else 1
    return next((n for n in (8, 4, 2) if n <= most and depth % (128 * n) == 0 and depth >= 1024 * n), 1)


def choose_columns(size: int) -> int:
    return 256 if size <= 256 else 128


def add_lora(
    x: Tensor, y: Tensor, lora: Lora, packed: Tensor, activation: Activation | None, gated: bool
) -> Tensor:
    (size, depth), (adapters, ranks, height) = x.shape, lora.up.shape
    width, splits = height // 2 if gated else height, choose_splits(size, depth)
    tiles, sums = _most_tiles(size, adapters), x.new_empty(splits, size, ranks, dtype=torch.float32)
    shared = {"RANKS": ranks, "TOKENS": _tile_tokens(size), "SPLITS": splits}
    run(
        _shrink, (_RANK_PROGRAMS, splits, tiles), x, lora.down, lora.ranks, packed, sums, size, DEPTH=depth,
        BLOCK=(1024 if size <= 256 else 256) // x.element_size(), num_stages=3, **shared,
    )  # fmt: skip
    out, columns = x.new_empty(size, width) if gated else y, choose_columns(size)
    run(
        _expand, (triton.cdiv(width, columns), tiles), sums, lora.up, lora.ranks, lora.spans, packed, y, out,
        size, WIDTH=width, COLUMNS=columns, ACTIVATION=activation, GATED=gated, num_stages=1, **shared,
    )  # fmt: skip
    return out


@triton.jit
def _tile(packed, ranks, tile, size, TOKENS: tl.constexpr):
    """Its adapter, the rank of that, its tokens, and which of those are real."""
    exists, words, places = tile < tl.load(packed), packed + 1 + size + 3 * tile, tl.arange(0, TOKENS)
    adapter, live = tl.load(words, exists, -1), places < tl.load(words + 2, exists, 0)
    tokens = tl.load(packed + 1 + tl.load(words + 1, exists, 0) + places, live, 0)
    return adapter.to(tl.int64), tl.load(ranks + adapter, adapter >= 0, 0), tokens.to(tl.int64), live


@triton.jit(do_not_specialize=["size"])
def _shrink(
    x, down, ranks, packed, sums, size, DEPTH: tl.constexpr, RANKS: tl.constexpr, TOKENS: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    PART: tl.constexpr = DEPTH // SPLITS
    split, steps = tl.program_id(1), tl.arange(0, _STEP)
    adapter, rank, tokens, live = _tile(packed, ranks, tl.program_id(2), size, TOKENS)
    down += (adapter * RANKS + steps) * DEPTH + split * PART
    if tl.program_id(0) * _STEP < rank:
        lines = tl.minimum(64 * tl.arange(0, 16), PART - 1)
        prefetch(down[:, None] + tl.program_id(0) * _STEP * DEPTH + lines[None, :], PDL)
    wait(PDL)
    for first in tl.range(tl.program_id(0) * _STEP, rank, tl.num_programs(0) * _STEP, num_stages=1):
        y = multiply(x + tokens * DEPTH + split * PART, live, down + first * DEPTH, PART, BLOCK)
        tl.store(sums + (split * size + tokens[:, None]) * RANKS + first + steps[None, :], y, live[:, None])


@triton.jit(do_not_specialize=["size"])
def _expand(
    sums, up, ranks, spans, packed, y, out, size, WIDTH: tl.constexpr, RANKS: tl.constexpr,
    TOKENS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    HEIGHT: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    start = tl.program_id(0) * COLUMNS
    columns = start + tl.arange(0, COLUMNS)[None, :]
    adapter, rank, tokens, live = _tile(packed, ranks, tl.program_id(1), size, TOKENS)
    up += (adapter * RANKS + tl.arange(0, _STEP)[:, None]) * HEIGHT + columns
    spans += adapter * (RANKS // _STEP * 2)
    y += tokens[:, None] * HEIGHT + columns
    inside = live[:, None] & (columns < WIDTH) & ((rank > 0) | (ACTIVATION is not None))
    if TOKENS > 16:  # Many waves of programs each wait for their loads, so the longest go first.
        gates, values = _results(y, inside, WIDTH, GATED, PDL)
    first = _begin(up, spans, rank, start, columns < WIDTH, HEIGHT, RANKS)
    second = (
        _begin(up + WIDTH, spans, rank, start + WIDTH, columns < WIDTH, HEIGHT, RANKS) if GATED else first
    )
    if TOKENS <= 16:  # One wave, which has read those weights while the previous kernel was still running.
        gates, values = _results(y, inside, WIDTH, GATED, PDL)
    sums += tokens[:, None] * RANKS + tl.arange(0, _STEP)[None, :]
    term = _term(first, up, sums, live, columns < WIDTH, size * RANKS, HEIGHT, SPLITS)
    result = activate(gates.to(tl.float32) + term, ACTIVATION)
    if GATED:
        term = _term(second, up + WIDTH, sums, live, columns < WIDTH, size * RANKS, HEIGHT, SPLITS)
        result *= gated_half(values.to(tl.float32) + term, ACTIVATION)
    tl.store(out + tokens[:, None] * WIDTH + columns, result, inside)


@triton.jit
def _results(y, inside, WIDTH: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr):
    wait(PDL)
    gates = tl.load(y, inside, 0)
    return gates, tl.load(y + WIDTH, inside, 0) if GATED else gates


@triton.jit
def _begin(up, spans, rank, start, inside, HEIGHT: tl.constexpr, RANKS: tl.constexpr):
    """The range of ranks that touch a block of columns, and the weights of its first step."""
    steps = tl.arange(0, triton.next_power_of_2(RANKS // _STEP))
    low, high = (
        tl.load(spans + 2 * steps, steps * _STEP < rank, 0),
        tl.load(spans + 2 * steps + 1, steps * _STEP < rank, 0),
    )
    touches = (low < start + inside.shape[1]) & (high > start)
    first, end = (
        tl.min(tl.where(touches, steps, RANKS)) * _STEP,
        tl.max(tl.where(touches, steps + 1, 0)) * _STEP,
    )
    return first, end, tl.load(up + first * HEIGHT, inside & (first < end), 0)


@triton.jit
def _term(begun, up, sums, live, inside, split_stride, HEIGHT: tl.constexpr, SPLITS: tl.constexpr):
    first, end, weights = begun
    term = tl.zeros((live.shape[0], weights.shape[1]), tl.float32)
    for rank in range(first, end, _STEP):
        shrunk = tl.zeros(sums.shape, tl.float32)
        for split in tl.static_range(SPLITS):
            shrunk += tl.load(sums + split * split_stride + rank, live[:, None], 0)
        term = tl.dot(shrunk.to(weights.dtype), weights, term, input_precision="tf32x3")
        weights = tl.load(up + (rank + _STEP) * HEIGHT, inside & (rank + _STEP < end), 0)
    return term
