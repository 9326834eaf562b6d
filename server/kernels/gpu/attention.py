"""Attention over token-level slots. attention_work.py explains splits, tiles and parts.

Scores are in base 2 throughout. The query heads of one KV head are rows of the same matrix product.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Heads, Scoring
from . import attention_work as work
from . import launch
from .launch import let_next_start, run, wait

_ITEM = tl.constexpr(work.ITEM_WORDS)
_TILE_ROWS = tl.constexpr(work.TILE_ROWS)
_LOG2_E = tl.constexpr(1.4426950408889634)
_NOTHING = tl.constexpr(-1e30)  # the top score of a row that has seen no key; -inf would make NaNs
_LARGEST_SUM = tl.constexpr(1e24)  # of weights; times any value, it is still finite
_LARGEST_HALF = tl.constexpr(65504.0)
MOST_PROGRAMS = 4096  # each takes every so-manyth item; an idle one still costs time


@dataclass(frozen=True)
class Plan:
    packed: Tensor
    table: Tensor
    positions: Tensor
    bounds: Tensor
    causal: bool
    parts: Tensor  # [parts, H, D] float32: attention over some of a token's keys
    part_weights: Tensor  # [parts, H] float32: log2 of each one's softmax denominator
    arrivals: Tensor  # [T, G] int32: splits that have finished; zero between launches


class Blocks(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # a key's slot is loaded before the key, so 3 stages look one block ahead, and 5 look two


def plan_attention(
    packed: Tensor, table: Tensor, positions: Tensor, heads: Heads, causal: bool, bounds: Tensor | None = None
) -> Plan:
    size = len(positions)
    count = work.most_parts(heads, size, len(table))
    parts = packed.new_empty(count, heads.query, heads.size, dtype=torch.float32)
    return Plan(
        packed,
        table,
        positions,
        positions if bounds is None else bounds,
        causal,
        parts,
        parts.new_empty(count, heads.query),
        packed.new_zeros(size, heads.kv),
    )


def tile_blocks(rows: int, width: int, itemsize: int) -> Blocks:
    """`rows` counts a step's pairs of a token and a query head. `width` is the padded head size."""
    card = launch.card()
    if itemsize > 2:
        return Blocks(32, 16, warps=4, stages=1) if width <= 256 else Blocks(16, 16, warps=8, stages=1)
    if width > 256:
        return Blocks(
            64 if card.capability == 90 else 32,
            32 if card.shared_memory >= 160 << 10 else 16,
            warps=8,
            stages=3,
        )
    # Where tall blocks would leave multiprocessors idle, short ones look further ahead.
    if card.capability == 90 and rows * max(128, width) <= 128 * 128 * card.multiprocessors:
        return Blocks(64, 64, warps=4, stages=5)
    if width == 256 and card.hopper:
        return Blocks(128, 64, warps=8, stages=3)
    if width > 128:
        return Blocks(64, 32 if card.shared_memory >= 160 << 10 else 16, warps=4, stages=3)
    if not card.hopper:
        return Blocks(128, 64 if card.shared_memory >= 160 << 10 else 32, warps=8, stages=3)
    return Blocks(128, 64, warps=4, stages=3)


def split_blocks(short: bool, group: int, width: int, itemsize: int) -> Blocks:
    """As few warps as have the registers for it: many small programs keep the most loads in flight."""
    rows = max(work.SPLIT_ROWS, triton.next_power_of_2(group))
    warps = min(8, max(1, rows * width * itemsize // 4096))
    if itemsize > 2:
        return Blocks(rows, 16, warps, stages=1)
    return Blocks(rows, 32 if width <= 256 else 16, warps, stages=3 if short else 5)


def attend(queries: Tensor, cache: Tensor, plan: Plan, scoring: Scoring) -> Tensor:
    count, query_heads, size = queries.shape
    heads = Heads(query_heads, cache.shape[2], size)
    group, width = heads.query // heads.kv, max(16, triton.next_power_of_2(size))
    out = queries.new_empty(count, query_heads * size)
    arguments = (
        queries, cache[0], cache[1], out, plan.packed, plan.table, plan.positions, plan.bounds,
        plan.parts, plan.part_weights, scoring.slopes, scoring.distance_bias, scoring.sinks,
        plan.table.stride(0),
    )  # fmt: skip
    constants = {
        "KV_HEADS": heads.kv, "GROUP": group, "SIZE": size, "WIDTH": width,
        "SCALE": scoring.scale, "SOFTCAP": scoring.softcap, "WINDOW": scoring.window, "CAUSAL": plan.causal,
        "REACH": 0 if scoring.distance_bias is None else scoring.distance_bias.shape[1] // 2,
    }  # fmt: skip
    if count > work.SPLITS_ONLY:
        blocks = tile_blocks(count * query_heads, width, queries.element_size())
        jobs = (count // work.tile_tokens(heads) + 8) * (work.TILE_ROWS // blocks.rows) * heads.kv
        freezes = not 100 <= launch.card().capability < 120  # Triton 3.6 cannot compile it for tensor memory.
        run(
            _attend_tiles, (min(MOST_PROGRAMS, jobs),), *arguments, **constants, MAY_FREEZE=freezes,
            ROWS=blocks.rows, KEYS=blocks.keys, num_warps=blocks.warps, num_stages=blocks.stages,
        )  # fmt: skip
    short = work.is_short(heads, count)
    blocks = split_blocks(short, group, width, queries.element_size())
    jobs = (work.most_in_splits(count, len(plan.table)) + work.most_splits(heads, count)) * heads.kv
    merged = 0 if short else max(1, min(16, 4096 // (triton.next_power_of_2(group) * width)))
    run(
        _attend_splits, (min(MOST_PROGRAMS, jobs),), *arguments, plan.arrivals, **constants,
        TOKENS=work.split_tokens(heads, count), ROWS=blocks.rows, KEYS=blocks.keys, MERGED=merged,
        BESIDE_TILES=count > work.SPLITS_ONLY, num_warps=blocks.warps, num_stages=blocks.stages,
    )  # fmt: skip
    if short:  # One warp sums without a barrier, and has the registers for 64 parts of 64 columns.
        columns = min(64, width // 2)
        run(
            _merge_parts, (query_heads, count, triton.cdiv(size, columns)), out, plan.packed, plan.parts,
            plan.part_weights, HEADS=query_heads, SIZE=size, COLUMNS=columns, num_warps=1,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["positions", "bounds"])
def _attend_tiles(
    queries, keys, values, out, packed, table, positions, bounds,
    parts, part_weights, slopes, distance_bias, sinks, table_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr,
    REACH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, MAY_FREEZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    tiles, tile_count = packed + 2 + tl.load(packed) * _ITEM, tl.load(packed + 1)
    # In this order, so that the splits need not wait. They read while the tiles multiply.
    wait(PDL)
    let_next_start(PDL)
    first_parts = tiles + tile_count * _ITEM
    for job in range(tl.program_id(0), tile_count * (_TILE_ROWS // ROWS) * KV_HEADS, tl.num_programs(0)):
        tile, kv_head = job // KV_HEADS * ROWS // _TILE_ROWS, job % KV_HEADS
        item, first_row = tiles + tile * _ITEM, job // KV_HEADS * ROWS - tile * _TILE_ROWS
        first_token, token_count, row = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        start, end, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        end = tl.where(token_count * GROUP > first_row, end, start)  # a short tile leaves some jobs no rows

        rows, columns = tl.arange(0, ROWS) + first_row, tl.arange(0, WIDTH)[None, :]
        live = rows < token_count * GROUP
        tokens = first_token + tl.minimum(rows // GROUP, token_count - 1)
        heads = kv_head * GROUP + rows % GROUP
        at = (tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads)[:, None] * SIZE + columns
        q = operand(tl.load(queries + at, columns < SIZE, 0), keys)
        position, bound = tl.load(positions + tokens), tl.load(bounds + tokens)
        places = position, bound

        # Every row sees all of the keys from `start` to `middle`, which therefore need no mask, and one more.
        open_end = end
        if CAUSAL:
            open_end = tl.minimum(end, tl.min(position) + 1)
            end = tl.minimum(end, tl.max(bound) + 1)
        if WINDOW:
            start = tl.maximum(start, tl.min(position) - WINDOW + 1)
        middle = start + tl.maximum(0, open_end - start - 1) // KEYS * KEYS
        source = keys + kv_head * SIZE, values + kv_head * SIZE, table + row.to(tl.int64) * table_stride
        state = _scan(
            no_keys(ROWS, WIDTH), q, places, heads, source, middle, end, slopes, distance_bias,
            KV_HEADS, SIZE, SCALE, SOFTCAP, WINDOW, CAUSAL, REACH, KEYS, RAGGED=True, FROZEN=False,
        )  # fmt: skip
        # The top score only keeps exp2 in range, and any type but float16 has range to spare. So the top of
        # those last keys can stand for all the others, which saves rescaling the sums after every block.
        FROZEN: tl.constexpr = MAY_FREEZE and q.dtype != tl.float16 and WINDOW == 0
        state = _scan(
            state, q, places, heads, source, start, middle, slopes, distance_bias,
            KV_HEADS, SIZE, SCALE, SOFTCAP, WINDOW, CAUSAL, REACH, KEYS, RAGGED=False, FROZEN=FROZEN,
        )  # fmt: skip
        if FROZEN:  # noqa: SIM102 (this is decided at compile time, and the next at run time)
            if tl.max(state[2]) > _LARGEST_SUM:
                state = _scan(
                    no_keys(ROWS, WIDTH), q, places, heads, source, start, end, slopes, distance_bias,
                    KV_HEADS, SIZE, SCALE, SOFTCAP, WINDOW, CAUSAL, REACH, KEYS, RAGGED=True, FROZEN=False,
                )  # fmt: skip
        if sinks is not None:
            state = _add_sinks(state, sinks + heads, part < 0)
        mixed, weight = normalize(state)
        if part < 0:
            tl.store(out + at, mixed, live[:, None] & (columns < SIZE))
        else:
            where = (tl.load(first_parts + tokens) + part) * (KV_HEADS * GROUP) + heads
            tl.store(parts + where[:, None] * SIZE + columns, mixed, live[:, None] & (columns < SIZE))
            tl.store(part_weights + where, weight, live)


@triton.jit(do_not_specialize_on_alignment=["positions", "bounds"])
def _attend_splits(
    queries, keys, values, out, packed, table, positions, bounds,
    parts, part_weights, slopes, distance_bias, sinks, table_stride, arrivals,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr,
    REACH: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, MERGED: tl.constexpr,
    BESIDE_TILES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    for job in range(tl.program_id(0), tl.load(packed) * KV_HEADS, tl.num_programs(0)):
        item, kv_head = packed + 2 + job // KV_HEADS * _ITEM, job % KV_HEADS
        token, row, start, end = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
        part, first_part = tl.load(item + 4), tl.load(item + 5)
        part_count, split_count = tl.load(item + 6), tl.load(item + 7)
        count, position = tl.load(item + 8) if TOKENS > 1 else 1, tl.load(positions + token)
        if CAUSAL:
            end = tl.minimum(end, tl.load(bounds + token + count - 1) + 1)
        if WINDOW:
            start = tl.maximum(start, position - WINDOW + 1)
        if not BESIDE_TILES:
            wait(PDL)

        rows, columns = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
        live, nth = rows < count * GROUP, tl.minimum(rows // GROUP, count - 1)
        heads, inside = kv_head * GROUP + rows % GROUP, live[:, None] & (columns < SIZE)
        token_start = token.to(tl.int64) * (KV_HEADS * GROUP * SIZE)
        at = (nth * (KV_HEADS * GROUP) + heads)[:, None] * SIZE + columns
        q = operand(tl.load(queries + token_start + at, inside, 0, cache_modifier=".cg"), keys)
        source = keys + kv_head * SIZE, values + kv_head * SIZE, table + row.to(tl.int64) * table_stride
        places = position + nth, tl.load(bounds + token + nth)
        state = _scan(  # One token sees all of the keys from `start` to `end`.
            no_keys(ROWS, WIDTH), q, places, heads, source, start, end, slopes, distance_bias,
            KV_HEADS, SIZE, SCALE, SOFTCAP, WINDOW * (TOKENS > 1), CAUSAL and TOKENS > 1, REACH, KEYS,
            RAGGED=True, FROZEN=False,
        )  # fmt: skip
        if sinks is not None:  # A token's last part is always a split's.
            state = _add_sinks(state, sinks + heads, part == first_part + part_count - 1)
        mixed, weight = normalize(state)
        if part_count == 1:
            tl.store(out + token_start + at, mixed, inside)
        else:
            where = (part + nth * part_count) * (KV_HEADS * GROUP) + heads
            tl.store(parts + where[:, None] * SIZE + columns, mixed, inside)
            tl.store(part_weights + where, weight, live)
            if MERGED:
                tl.debug_barrier()  # all of this program's stores come before the count that announces them
                counter = arrivals + token * KV_HEADS + kv_head
                if tl.atomic_add(counter, 1, sem="acq_rel") == split_count - 1:
                    tl.store(counter, 0)
                    if part_count > split_count:  # The other parts come from tiles.
                        wait(PDL)
                    merge(
                        out + token_start, parts, part_weights, first_part, part_count, kv_head,
                        tl.arange(0, WIDTH), KV_HEADS, GROUP, SIZE, MERGED,
                    )  # fmt: skip
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _merge_parts(
    out, packed, parts, part_weights, HEADS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    head, token = tl.program_id(0), tl.program_id(1)
    out, columns = out + token * (HEADS * SIZE), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    own = packed + 2 + (tl.load(packed) + tl.load(packed + 1)) * _ITEM + token
    first_part, part_count = tl.load(own), tl.load(own + tl.num_programs(1))
    wait(PDL)
    if part_count > 16:
        merge(out, parts, part_weights, first_part, part_count, head, columns, HEADS, 1, SIZE, MERGED=64)
    elif part_count > 1:
        merge(out, parts, part_weights, first_part, part_count, head, columns, HEADS, 1, SIZE, MERGED=16)


@triton.jit
def operand(q, keys):
    """The queries, in the products' type. FP8 becomes float16 in one instruction, but bfloat16 slowly."""
    if keys.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
        q = tl.clamp(q.to(tl.float32), -_LARGEST_HALF, _LARGEST_HALF, tl.PropagateNan.ALL).to(tl.float16)
    return q


@triton.jit
def no_keys(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """An online softmax's state: the weighted values, the top score and the sum of the weights."""
    top = tl.full((ROWS,), _NOTHING, tl.float32)
    return tl.zeros((ROWS, WIDTH), tl.float32), top, tl.zeros((ROWS,), tl.float32)


@triton.jit
def _scan(
    state, q, places, heads, source, start, end, slopes, distance_bias,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr, CAUSAL: tl.constexpr, REACH: tl.constexpr, KEYS: tl.constexpr, RAGGED: tl.constexpr,
    FROZEN: tl.constexpr,
):  # fmt: skip
    """Folds keys start to end - 1 into an online softmax. Unless RAGGED, they are whole, past blocks."""
    mixed, top, total = state
    keys, values, slots = source
    position, bound = places
    columns = tl.arange(0, q.shape[1])[None, :]
    PLAIN: tl.constexpr = SOFTCAP == 0 and slopes is None and distance_bias is None
    FACTOR: tl.constexpr = SCALE * _LOG2_E if PLAIN else _LOG2_E
    for first in range(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        # Past the end the last slot is read again: another one may hold NaN, and 0 * NaN is NaN.
        slot = tl.load(slots + (tl.minimum(at, end - 1) if RAGGED else at))
        offsets = slot.to(tl.int64)[:, None] * (KV_HEADS * SIZE) + columns
        if q.shape[1] == SIZE:
            k, v = tl.load(keys + offsets), tl.load(values + offsets)
        else:
            k = tl.load(keys + offsets, columns < SIZE, 0.0)
            v = tl.load(values + offsets, columns < SIZE, 0.0)
        k, v = k.to(q.dtype), v.to(q.dtype)  # the cache may be FP8
        scores = tl.dot(q, tl.trans(k), input_precision="tf32x3")

        distance = at[None, :] - position[:, None]
        if not PLAIN:
            scores *= SCALE
        if SOFTCAP != 0:  # tanh(x) = 2 sigmoid(2x) - 1
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        if slopes is not None:
            scores += tl.load(slopes + heads)[:, None] * distance
        if distance_bias is not None:
            clamped = tl.minimum(tl.maximum(distance, -REACH), REACH)
            scores += tl.load(distance_bias + heads[:, None] * (2 * REACH + 1) + REACH + clamped)
        if WINDOW:
            scores = tl.where(distance > -WINDOW, scores, -float("inf"))
        if RAGGED:
            last = tl.minimum(bound, end - 1)[:, None] if CAUSAL else end - 1
            scores = tl.where(at[None, :] <= last, scores, -float("inf"))

        if not FROZEN:
            new_top = tl.maximum(top, tl.max(scores, 1) * FACTOR)
            shrink = tl.exp2(top - new_top)
            mixed, top, total = mixed * shrink[:, None], new_top, total * shrink
        weights = tl.exp2(scores * FACTOR - top[:, None])
        total += tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed, input_precision="tf32x3")
    return mixed, top, total


@triton.jit
def _add_sinks(state, sinks, counted):
    """A sink is a key with no value. It is `counted` in only one of a token's parts."""
    mixed, top, total = state
    score = tl.where(counted, tl.load(sinks) * _LOG2_E, -float("inf"))
    new_top = tl.maximum(top, score)
    shrink = tl.exp2(top - new_top)
    return mixed * shrink[:, None], new_top, total * shrink + tl.exp2(score - new_top)


@triton.jit
def normalize(state):
    """A window can leave a part with no keys: it then weighs nothing."""
    mixed, top, total = state
    total = tl.where(total == 0, 1, total)
    return mixed * (1 / total)[:, None], top + tl.log2(total)


@triton.jit
def merge(
    out, parts, part_weights, first_part, part_count, kv_head, columns,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, MERGED: tl.constexpr,
):  # fmt: skip
    """Reads MERGED parts at a time, from L2: another multiprocessor wrote them during this launch."""
    rows = tl.arange(0, triton.next_power_of_2(GROUP))
    heads = kv_head * GROUP + tl.minimum(rows, GROUP - 1)
    mixed = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    top, total = tl.full(rows.shape, _NOTHING, tl.float32), tl.zeros(rows.shape, tl.float32)
    for first in tl.range(0, part_count, MERGED, num_stages=1):
        nth = first + tl.arange(0, MERGED)[:, None]
        where, there = (first_part + nth) * (KV_HEADS * GROUP) + heads[None, :], nth < part_count
        logs = tl.load(part_weights + where, there, -float("inf"), cache_modifier=".cg")
        at = where[:, :, None] * SIZE + columns
        pieces = tl.load(parts + at, there[:, :, None] & (columns < SIZE), 0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(logs, 0))
        weights, shrink = tl.exp2(logs - new_top[None, :]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 0)
        mixed = mixed * shrink[:, None] + tl.sum(pieces * weights[:, :, None], 0)
        top = new_top
    inside = (rows < GROUP)[:, None] & (columns < SIZE)[None, :]
    tl.store(out + heads[:, None] * SIZE + columns[None, :], mixed / total[:, None], inside)
