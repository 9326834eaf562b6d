"""Latent attention, over the splits and tiles of attention_work.py.

All heads share a token's one cached vector. Its first RANK columns are both key and value, so they are loaded
once for the two products. The other TURNED columns are a key only.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Heads, Norm
from . import attention_work as work
from . import launch, normalization
from .attention import MOST_PROGRAMS, Blocks, Plan, merge, no_keys, normalize, operand
from .launch import let_next_start, run, wait

_ITEM = tl.constexpr(work.ITEM_WORDS)
_TILE_ROWS = tl.constexpr(work.TILE_ROWS)
_LOG2_E = 1.4426950408889634


def store_latents(
    latents: Tensor,
    turning: Tensor,
    queries: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotary: Tensor,
    norm: Norm,
) -> None:
    run(
        _store_latents, (len(latents), 2), latents, turning, queries, cache, positions, slots, rotary,
        norm.weight, norm.eps, HEADS=turning.shape[1], RANK=len(norm.weight), PAIRS=rotary.shape[1] // 2,
        LATENT_STRIDE=latents.stride(0) if len(latents) > 1 else 0,
        TOKEN_STRIDE=turning.stride(0) if len(latents) > 1 else 0, HEAD_STRIDE=turning.stride(1),
    )  # fmt: skip


def attend_latents(queries: Tensor, cache: Tensor, plan: Plan, scale: float, rank: int) -> Tensor:
    count, query_heads, size = queries.shape
    heads, width = Heads(query_heads, 1, size), max(16, triton.next_power_of_2(rank))
    out = queries.new_empty(count, query_heads, rank)
    arguments = (
        queries, cache, out, plan.packed, plan.table, plan.positions, plan.parts, plan.part_weights,
        plan.table.stride(0),
    )  # fmt: skip
    constants = {
        "HEADS": query_heads, "RANK": rank, "TURNED": size - rank, "WIDTH": width, "FACTOR": scale * _LOG2_E,
    }  # fmt: skip
    if count > work.SPLITS_ONLY:
        blocks = _tile_blocks(queries.element_size())
        jobs = (count // work.tile_tokens(heads) + 8) * (work.TILE_ROWS // blocks.rows)
        run(
            _latent_tiles, (min(MOST_PROGRAMS, jobs),), *arguments, **constants,
            ROWS=blocks.rows, KEYS=blocks.keys, num_warps=blocks.warps, num_stages=blocks.stages,
        )  # fmt: skip
    blocks, decodes = (
        _split_blocks(query_heads, queries.element_size()),
        work.most_in_splits(count, len(plan.table)),
    )
    grid = (
        min(MOST_PROGRAMS, decodes + work.wanted_splits(heads, count)),
        triton.cdiv(query_heads, blocks.rows),
    )
    run(
        _latent_splits, grid, *arguments, **constants,
        ROWS=blocks.rows, KEYS=blocks.keys, num_warps=blocks.warps, num_stages=blocks.stages,
    )  # fmt: skip
    run(
        _merge_latents, (decodes, query_heads), out, plan.packed, plan.parts, plan.part_weights,
        HEADS=query_heads, RANK=rank, WIDTH=width,
    )  # fmt: skip
    return out


def _tile_blocks(itemsize: int) -> Blocks:
    card = launch.card()
    if itemsize > 2:
        return Blocks(16, 16, warps=8, stages=1)
    return Blocks(64 if card.capability == 90 else 32, 32, warps=8, stages=3)


def _split_blocks(heads: int, itemsize: int) -> Blocks:
    if itemsize > 2:
        return Blocks(16, 16, warps=8, stages=1)
    keys = 32 if launch.card().shared_memory >= 160 << 10 else 16
    return Blocks(16, keys, warps=4, stages=5) if heads <= 16 else Blocks(32, keys, warps=8, stages=5)


@triton.jit(do_not_specialize_on_alignment=["latents", "turning", "positions", "slots"])
def _store_latents(
    latents, turning, queries, cache, positions, slots, rotary, gain, eps,
    HEADS: tl.constexpr, RANK: tl.constexpr, PAIRS: tl.constexpr,
    LATENT_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for a token's queries, and one for what it caches."""
    let_next_start(PDL)
    SIZE: tl.constexpr = RANK + 2 * PAIRS
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    rotary += tl.load(positions + token).to(tl.int64) * (2 * PAIRS)
    wait(PDL)
    if tl.program_id(1) == 0:
        own = queries + token * (HEADS * SIZE) + RANK
        _turn(turning + token * TOKEN_STRIDE, own, rotary, HEADS, HEAD_STRIDE, SIZE, PAIRS)
    elif slot >= 0:
        source, target = latents + token * LATENT_STRIDE, cache + slot * SIZE
        columns = tl.arange(0, triton.next_power_of_2(RANK))
        latent = tl.load(source + columns, columns < RANK, 0).to(tl.float32)
        gains = tl.load(gain + columns, columns < RANK, 0).to(tl.float32)
        tl.store(
            target + columns, normalization.normalize(latent, gains, None, eps, RANK, False), columns < RANK
        )
        _turn(source + RANK, target + RANK, rotary, 1, 0, 0, PAIRS)


@triton.jit
def _turn(
    source, target, rotary,
    HEADS: tl.constexpr, SOURCE_STRIDE: tl.constexpr, TARGET_STRIDE: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
    inside = (heads < HEADS) & (pairs < PAIRS)
    first, at = source + heads * SOURCE_STRIDE + pairs, target + heads * TARGET_STRIDE + pairs
    a, b = tl.load(first, inside, 0).to(tl.float32), tl.load(first + PAIRS, inside, 0).to(tl.float32)
    cos, sin = tl.load(rotary + pairs, pairs < PAIRS, 0), tl.load(rotary + PAIRS + pairs, pairs < PAIRS, 0)
    tl.store(at, a * cos - b * sin, inside)
    tl.store(at + PAIRS, b * cos + a * sin, inside)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _latent_tiles(
    queries, cache, out, packed, table, positions, parts, part_weights, table_stride,
    HEADS: tl.constexpr, RANK: tl.constexpr, TURNED: tl.constexpr, WIDTH: tl.constexpr, FACTOR: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    tiles, tile_count = packed + 2 + tl.load(packed) * _ITEM, tl.load(packed + 1)
    first_parts = tiles + tile_count * _ITEM
    for job in range(tl.program_id(0), tile_count * (_TILE_ROWS // ROWS), tl.num_programs(0)):
        item, first_row = (
            tiles + job * ROWS // _TILE_ROWS * _ITEM,
            job * ROWS - job * ROWS // _TILE_ROWS * _TILE_ROWS,
        )
        first_token, token_count, row = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        start, end, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        end = tl.where(token_count * HEADS > first_row, end, start)  # a short tile leaves some jobs no rows
        wait(PDL)

        rows, columns = tl.arange(0, ROWS) + first_row, tl.arange(0, WIDTH)[None, :]
        tokens, heads = first_token + tl.minimum(rows // HEADS, token_count - 1), rows % HEADS
        at, position = tokens.to(tl.int64) * HEADS + heads, tl.load(positions + tokens)
        mixed, weight = _attend(
            queries + at * (RANK + TURNED), position, cache, table + row.to(tl.int64) * table_stride,
            start, tl.minimum(end, tl.max(position) + 1), RANK, TURNED, WIDTH, FACTOR, KEYS,
        )  # fmt: skip
        live = rows < token_count * HEADS
        if part < 0:
            tl.store(out + at[:, None] * RANK + columns, mixed, live[:, None] & (columns < RANK))
        else:
            where = (tl.load(first_parts + tokens) + part) * HEADS + heads
            tl.store(parts + where[:, None] * RANK + columns, mixed, live[:, None] & (columns < RANK))
            tl.store(part_weights + where, weight, live)
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _latent_splits(
    queries, cache, out, packed, table, positions, parts, part_weights, table_stride,
    HEADS: tl.constexpr, RANK: tl.constexpr, TURNED: tl.constexpr, WIDTH: tl.constexpr, FACTOR: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS of the heads."""
    let_next_start(PDL)
    for job in range(tl.program_id(0), tl.load(packed), tl.num_programs(0)):
        item = packed + 2 + job * _ITEM
        token, row, start, end = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
        part, part_count, position = tl.load(item + 4), tl.load(item + 6), tl.load(positions + token)
        wait(PDL)

        rows, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
        at = token.to(tl.int64) * HEADS + tl.minimum(rows, HEADS - 1)
        mixed, weight = _attend(
            queries + at * (RANK + TURNED), tl.full((ROWS,), 0, tl.int32) + position, cache,
            table + row.to(tl.int64) * table_stride, start, tl.minimum(end, position + 1),
            RANK, TURNED, WIDTH, FACTOR, KEYS,
        )  # fmt: skip
        inside = (rows < HEADS)[:, None] & (columns < RANK)
        if part_count == 1:
            tl.store(out + at[:, None] * RANK + columns, mixed, inside)
        else:
            tl.store(parts + (part * HEADS + rows)[:, None] * RANK + columns, mixed, inside)
            tl.store(part_weights + part * HEADS + rows, weight, rows < HEADS)
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _merge_latents(
    out, packed, parts, part_weights, HEADS: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One program for each head. A token's parts are too many and too wide to leave to its last split."""
    let_next_start(PDL)
    token, split_count, found = tl.program_id(0), tl.load(packed), -1
    for first in range(0, split_count, 512):
        splits = first + tl.arange(0, 512)
        own = tl.load(packed + 2 + splits * _ITEM, splits < split_count, -1) == token
        found = tl.maximum(found, tl.max(tl.where(own, splits, -1)))
    first_part = tl.load(packed + 2 + found * _ITEM + 5, found >= 0, 0)
    part_count = tl.load(packed + 2 + found * _ITEM + 6, found >= 0, 0)
    wait(PDL)
    if part_count > 1:
        merge(
            out + token.to(tl.int64) * (HEADS * RANK), parts, part_weights, first_part, part_count,
            tl.program_id(1), tl.arange(0, WIDTH), HEADS, 1, RANK, MERGED=16,
        )  # fmt: skip


@triton.jit
def _attend(
    query_rows, position, cache, slots, start, end,
    RANK: tl.constexpr, TURNED: tl.constexpr, WIDTH: tl.constexpr, FACTOR: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Causal attention over keys start to end - 1: its result, and log2 of its softmax denominator."""
    TURNED_WIDTH: tl.constexpr = max(16, triton.next_power_of_2(TURNED))
    q = operand(_load_columns(query_rows, RANK, WIDTH), cache)
    q_turned = operand(_load_columns(query_rows + RANK, TURNED, TURNED_WIDTH), cache)
    mixed, top, total = no_keys(query_rows.shape[0], WIDTH)
    last = tl.minimum(position, end - 1)[:, None]
    for first in range(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        # Past the end the last slot is read again: another one may hold NaN, and 0 * NaN is NaN.
        key_rows = cache + tl.load(slots + tl.minimum(at, end - 1)).to(tl.int64) * (RANK + TURNED)
        latents = _load_columns(key_rows, RANK, WIDTH).to(q.dtype)  # the cache may be FP8
        turned = _load_columns(key_rows + RANK, TURNED, TURNED_WIDTH).to(q.dtype)
        # The precision is for float32, where the faster tf32x3 outgrows a small card's shared memory.
        scores = tl.dot(q_turned, tl.trans(turned), input_precision="ieee")
        scores = tl.dot(q, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where(at[None, :] <= last, scores * FACTOR, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(q.dtype), latents, mixed * shrink[:, None], input_precision="ieee")
    return normalize((mixed, top, total))


@triton.jit
def _load_columns(rows, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    pointers = rows[:, None] + columns
    return tl.load(pointers) if COUNT == WIDTH else tl.load(pointers, columns < COUNT, 0.0)
