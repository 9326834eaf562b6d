"""Head norms, rotary positions and the store into KV slots, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Norm
from .launch import let_next_start, run, wait


def rotate_and_store(
    qkv: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotary: Tensor | None = None,
    head_norms: tuple[Norm, ...] | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, size = cache.shape
    heads = qkv.shape[1] // size - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads, size)
    gains = (*(norm.weight for norm in head_norms or ()), None, None, None)[:3]
    keys, values = cache.unbind() if kv_heads else (None, None)
    run(
        _rotate_and_store, (len(qkv), 3), qkv, queries if heads else None, keys, values,
        positions, slots, rotary, *gains, 0.0 if head_norms is None else head_norms[0].eps,
        cache_scales, HEADS=heads, KV_HEADS=kv_heads, SIZE=size,
        PAIRS=0 if rotary is None else rotary.shape[1] // 2,
        STRIDE=qkv.stride(0), FEW=len(qkv) <= 32, num_warps=8 if heads * size > 4096 else 4,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rotate_and_store(
    qkv, queries, keys, values, positions, slots, rotary, query_gain, key_gain, value_gain, eps, cache_scales,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    STRIDE: tl.constexpr, FEW: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program each for a token's queries, keys and values."""
    if not FEW:
        let_next_start(PDL)
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + token).to(tl.int64)
    if rotary is not None:
        rotary += tl.load(positions + token).to(tl.int64) * (2 * PAIRS)
    qkv += token * STRIDE
    factor = 1.0
    if cache_scales is not None:
        factor = tl.load(cache_scales + part // 2)
        factor = tl.where(part == 0, factor, 1 / factor)
    wait(PDL)
    if FEW:  # any earlier, attention's few programs would all go where the product before us left room
        let_next_start(PDL)
    if part == 0:
        if queries is not None:
            _move_heads(
                qkv, queries + token * (HEADS * SIZE), rotary, query_gain, eps, factor, HEADS, SIZE, PAIRS
            )
    elif keys is not None and slot >= 0:
        at = slot * (KV_HEADS * SIZE)
        if part == 1:
            _move_heads(qkv + HEADS * SIZE, keys + at, rotary, key_gain, eps, factor, KV_HEADS, SIZE, PAIRS)
        else:
            _move_heads(
                qkv + (HEADS + KV_HEADS) * SIZE, values + at, None, value_gain, eps, factor, KV_HEADS, SIZE, 0
            )


@triton.jit
def _move_heads(
    source, target, rotary, gain, eps, factor, HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr
):
    scale = 1.0
    if gain is not None:
        whole, _, _ = _columns(source, None, 1.0, 0, SIZE, HEADS, SIZE)
        scale = tl.rsqrt(tl.sum(whole * whole, 1) / SIZE + eps)[:, None]
    if PAIRS > 0:
        a, at, inside = _columns(source, gain, scale, 0, PAIRS, HEADS, SIZE)
        b, _, _ = _columns(source, gain, scale, PAIRS, PAIRS, HEADS, SIZE)
        pairs = tl.arange(0, a.shape[1])[None, :]
        cos, sin = (
            tl.load(rotary + pairs, pairs < PAIRS, 0),
            tl.load(rotary + PAIRS + pairs, pairs < PAIRS, 0),
        )
        tl.store(target + at, (a * cos - b * sin) * factor, inside)
        tl.store(target + at + PAIRS, (b * cos + a * sin) * factor, inside)
    if 2 * PAIRS < SIZE:
        rest, rest_at, rest_inside = _columns(source, gain, scale, 2 * PAIRS, SIZE - 2 * PAIRS, HEADS, SIZE)
        tl.store(target + rest_at, rest * factor, rest_inside)


@triton.jit
def _columns(
    source, gain, scale, FIRST: tl.constexpr, COUNT: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr
):
    """COUNT columns of every head, normalized if there is a gain, with their offsets and their mask."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    at, inside = heads * SIZE + FIRST + columns, (heads < HEADS) & (columns < COUNT)
    x = tl.load(source + at, inside, 0).to(tl.float32)
    if gain is not None:
        x *= scale * tl.load(gain + FIRST + columns, columns < COUNT, 0).to(tl.float32)
    return x, at, inside
