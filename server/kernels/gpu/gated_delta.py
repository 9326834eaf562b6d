"""The gated delta rule. A decode is one fused kernel, and a prompt is solved a chunk at a time.

Within a chunk, let G be the running sum of the log decays, and S the state before it. The tokens' corrections
to the state are then U - W S, where (I + A) [W, U] = beta [exp(G) K, V], and A is the part of
beta exp(G_i - G_j) K K^T below the diagonal. W and U need no state, so only the scan is sequential.

The packed form is: the numbers of short spans, long spans and tiles, and where the links begin. Then come
those items and the spans that continue others, four words each. An item's link is the span that continues it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import L2_EPS, DeltaRule, Ints
from . import launch
from .activation import activate
from .launch import let_next_start, prefetch, run, wait

# A span: first token, tokens, the state that it reads, the one that it writes.
# A tile: its long span's first token, tokens and state to read, and its own offset in that span.
_TILE_TOKENS = 64
_TILE = tl.constexpr(_TILE_TOKENS)
_L2_EPS = tl.constexpr(L2_EPS)
_RECURRENT_ONLY = 16  # batches up to this size save the launches of the chunked kernels
_MOST_PROGRAMS = 4096
_CONVOLVED = 16  # tokens for one program of the convolution
_CARRIED = 32  # columns of the state for one program of the scan


@dataclass(frozen=True)
class Plan:
    packed: Tensor
    rows: int  # no step has more spans


class Blocks(NamedTuple):
    chunk: int  # tokens
    scan_stages: int


def packed_states_limit(size: int) -> int:
    return 4 + 5 * (size + size // _TILE_TOKENS + 1)  # a long span has two tokens or more


def pack_states(counts: Ints, states: Ints, size: int) -> Ints:
    spans = np.column_stack((counts.cumsum() - counts, counts, *states))
    is_long = counts > (1 if size > _RECURRENT_ONLY else size)
    continues = np.append(False, states[0, 1:] == states[1, :-1])[: len(spans)]
    short, long, later = spans[~is_long & ~continues], spans[is_long], spans[continues]
    long = long[np.argsort(-long[:, 1])]  # the longest scan decides when the kernel ends
    tiles = [(*span[:3], offset) for span in long.tolist() for offset in range(0, span[1], _TILE_TOKENS)]
    first_later = len(short) + len(long) + len(tiles)
    items = np.where(continues, first_later + continues.cumsum(), (~is_long & ~continues).cumsum()) - 1
    links = np.full(first_later + len(later), -1)
    links[items[np.flatnonzero(continues) - 1]] = items[continues]
    counted = [len(short), len(long), len(tiles), 4 + 4 * len(links)]
    parts = (counted, short.ravel(), long.ravel(), np.ravel(tiles), later.ravel(), links)
    return np.concatenate(parts, dtype=np.int32, casting="unsafe")


def plan_states(packed: Tensor, rows: int) -> Plan:
    return Plan(packed, rows)


def choose_blocks(itemsize: int) -> Blocks:
    return (
        Blocks(16, scan_stages=1)
        if itemsize > 2
        else Blocks(64, scan_stages=3 if launch.card().hopper else 1)
    )


def gated_delta(x: Tensor, recurrence: Tensor, history: Tensor, plan: Plan, rule: DeltaRule) -> Tensor:
    count, (_, heads, key_size, value_size) = len(x), recurrence.shape
    out, blocks = x.new_empty(count, heads * value_size), choose_blocks(x.element_size())
    width = max(16, triton.next_power_of_2(max(key_size, value_size)))
    shape = {
        "KEY_HEADS": rule.key_heads, "HEADS": heads, "KEY_SIZE": key_size, "VALUE_SIZE": value_size,
        "WIDTH": width, "TAPS": len(rule.taps), "STRIDE": x.stride(0),
    }  # fmt: skip
    run(
        _step, (min(_MOST_PROGRAMS, min(count, plan.rows) * heads),), x, recurrence, history, out,
        plan.packed, rule.taps, rule.rates, rule.step_bias, rule.norm.weight, rule.norm.eps, **shape,
        num_stages=1,
    )  # fmt: skip
    if count <= _RECURRENT_ONLY:
        return out

    def grid(jobs_in_a_tile: int) -> tuple[int]:
        return (min(_MOST_PROGRAMS, (count // _TILE_TOKENS + 1) * jobs_in_a_tile),)

    # `out` holds V, then U, then the result before its norm, and then the result.
    qk, pieces = x.new_empty(count, 2, rule.key_heads, key_size), _TILE_TOKENS // _CONVOLVED
    run(
        _convolve, grid(pieces * (2 * rule.key_heads + heads)), x, history, qk, out, plan.packed, rule.taps,
        **shape, TOKENS=_CONVOLVED, PIECES=pieces, num_stages=1,
    )  # fmt: skip
    # By token and head: W, the scores Q K^T within the chunk, and G.
    w, scores = x.new_empty(count, heads, key_size), x.new_empty(count, heads, blocks.chunk)
    solved = (qk, out, w, scores, x.new_empty(count, heads, dtype=torch.float32), plan.packed)
    pieces, values = _TILE_TOKENS // blocks.chunk, min(_CARRIED, width)
    run(
        _solve, grid(pieces * heads), x, *solved, rule.rates, rule.step_bias, **shape, CHUNK=blocks.chunk,
        PIECES=pieces, num_stages=1,
    )  # fmt: skip
    run(
        _scan, (launch.card().multiprocessors,), x, recurrence, history, *solved, **shape, CHUNK=blocks.chunk,
        VALUES=values, PIECES=width // values, num_stages=blocks.scan_stages,
    )  # fmt: skip
    run(_normalize, grid(heads), x, out, plan.packed, rule.norm.weight, rule.norm.eps, **shape, num_warps=8)
    return out


@triton.jit
def _item(items, index):
    item = items + 4 * index
    return tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)


@triton.jit
def _tile(packed, index):
    return _item(packed + 4, tl.load(packed) + tl.load(packed + 1) + index)


@triton.jit
def _sources(
    x, history, first, state, head,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """For each of a head's q, k and v: its span's start, its history, whether it has one, and its channel."""
    x += first.to(tl.int64) * STRIDE
    history += (state.to(tl.int64) * HEADS + head) * ((TAPS - 1) * (2 * KEY_SIZE + VALUE_SIZE))
    q = head // (HEADS // KEY_HEADS) * KEY_SIZE
    k, v = q + KEY_HEADS * KEY_SIZE, 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE
    return (
        (x + q, history, state >= 0, q),
        (x + k, history + KEY_SIZE, state >= 0, k),
        (x + v, history + 2 * KEY_SIZE, state >= 0, v),
    )


@triton.jit
def _inputs(source, at, inside, TAPS: tl.constexpr, STRIDE: tl.constexpr, OWN: tl.constexpr):
    """The inputs at these offsets in a span. Those before its start are in its history, or are zero."""
    rows = tl.where(at >= 0, source[0] + at * STRIDE, source[1] + (TAPS - 1 + at) * OWN)
    columns = tl.arange(0, inside.shape[1])[None, :]
    return tl.load(rows[:, None] + columns, inside & ((at >= 0) | source[2])[:, None], 0)


@triton.jit
def _remember(
    sources, targets, count,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
):  # fmt: skip
    """Writes a span's last inputs to a history, which may be the one that it reads."""
    OWN: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    rows, columns = tl.arange(0, triton.next_power_of_2(TAPS)), tl.arange(0, WIDTH)[None, :]
    at, kept, cells = count - (TAPS - 1) + rows, (rows < TAPS - 1)[:, None], rows[:, None] * OWN + columns
    in_key, in_value = kept & (columns < KEY_SIZE), kept & (columns < VALUE_SIZE)
    q = _inputs(sources[0], at, in_key, TAPS, STRIDE, OWN)
    k = _inputs(sources[1], at, in_key, TAPS, STRIDE, OWN)
    v = _inputs(sources[2], at, in_value, TAPS, STRIDE, OWN)
    tl.debug_barrier()
    tl.store(targets[0][1] + cells, q, in_key)
    tl.store(targets[1][1] + cells, k, in_key)
    tl.store(targets[2][1] + cells, v, in_value)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 1) + _L2_EPS)[:, None]


@triton.jit
def _gates(gates, live, head, rates, step_bias, HEADS: tl.constexpr):
    """From pointers to the tokens' gates: beta, and the log of the decay. Both are 0 where not live."""
    beta = tl.sigmoid(tl.load(gates + head, live, 0).to(tl.float32))
    step = tl.load(gates + HEADS + head, live, 0).to(tl.float32) + tl.load(step_bias + head)
    small = tl.exp(-tl.abs(step))  # below 1e-3, 1 + small would round most of it away
    softplus = tl.maximum(step, 0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))
    return tl.where(live, beta, 0), tl.where(live, -tl.load(rates + head) * softplus, 0)


@triton.jit
def _gated_norm(y, z, gain, eps, SIZE: tl.constexpr):
    return y * tl.rsqrt(tl.sum(y * y, 1) / SIZE + eps)[:, None] * gain * activate(z.to(tl.float32), "silu")


@triton.jit
def _convolve_one(
    source, inside, taps, at,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, OWN: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.arange(0, triton.next_power_of_2(TAPS)), tl.arange(0, inside.shape[1])[None, :]
    inside &= (rows < TAPS)[:, None]
    weights = tl.load(taps + source[3] + rows[:, None] * CHANNELS + columns, inside, 0).to(tl.float32)
    inputs = _inputs(source, at - (TAPS - 1) + rows, inside, TAPS, STRIDE, OWN).to(tl.float32)
    return activate(tl.sum(inputs * weights, 0)[None, :], "silu")


@triton.jit
def _step(
    x, recurrence, history, out, packed, taps, rates, step_bias, gain, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The convolution, gates, recurrence and gated norm of a short span, for one head, token by token."""
    let_next_start(PDL)
    OWN: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    CELLS: tl.constexpr = KEY_SIZE * VALUE_SIZE
    keys, columns = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    in_key, in_value = columns < KEY_SIZE, columns < VALUE_SIZE
    cells, inside = keys * VALUE_SIZE + columns, (keys < KEY_SIZE) & in_value
    for job in range(tl.program_id(0), tl.load(packed) * HEADS, tl.num_programs(0)):
        item, head = job // HEADS, job % HEADS
        while item >= 0:
            first, count, read, write = _item(packed + 4, item)
            item = tl.load(packed + tl.load(packed + 3) + item)
            before = recurrence + (tl.maximum(0, read).to(tl.int64) * HEADS + head) * CELLS
            after = recurrence + (write.to(tl.int64) * HEADS + head) * CELLS
            prefetch(before + tl.minimum(32 * tl.arange(0, WIDTH * WIDTH // 32), CELLS - 1), PDL)
            sources = _sources(
                x, history, first, read, head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS, STRIDE
            )
            gains = tl.load(gain + columns, in_value, 0).to(tl.float32)
            wait(PDL)
            for at in range(count):
                token = (first + at).to(tl.int64)
                row, own = x + token * STRIDE + CHANNELS, head * VALUE_SIZE + columns
                z = tl.load(row + own, in_value, 0)
                q = _convolve_one(sources[0], in_key, taps, at, TAPS, STRIDE, OWN, CHANNELS)
                k = _convolve_one(sources[1], in_key, taps, at, TAPS, STRIDE, OWN, CHANNELS)
                v = _convolve_one(sources[2], in_value, taps, at, TAPS, STRIDE, OWN, CHANNELS)
                beta, log_decay = _gates(row + HEADS * VALUE_SIZE, at >= 0, head, rates, step_bias, HEADS)
                q, k = tl.trans(_unit(q)) * KEY_SIZE**-0.5, tl.trans(_unit(k))
                state = tl.load(
                    tl.where(at == 0, before, after) + cells, inside & ((read >= 0) | (at > 0)), 0
                )
                state *= tl.exp(log_decay)
                state += k * (beta * (v - tl.sum(state * k, 0)[None, :]))
                tl.store(after + cells, state, inside)
                y = _gated_norm(tl.sum(state * q, 0)[None, :], z, gains, eps, VALUE_SIZE)
                tl.store(out + token * (HEADS * VALUE_SIZE) + own, y, in_value)
                tl.debug_barrier()  # the next token reads what this one wrote
            targets = _sources(
                x, history, first, write, head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS, STRIDE
            )
            _remember(sources, targets, count, KEY_SIZE, VALUE_SIZE, WIDTH, TAPS, STRIDE)
            tl.debug_barrier()  # and so does the span that continues this one
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _convolve_many(
    source, in_head, taps, at, live,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, OWN: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, in_head.shape[1])[None, :]
    y = tl.zeros((at.shape[0], in_head.shape[1]), tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(taps + source[3] + tap * CHANNELS + columns, in_head, 0).to(tl.float32)
        y += weights * _inputs(source, at - (TAPS - 1) + tap, live & in_head, TAPS, STRIDE, OWN).to(
            tl.float32
        )
    return activate(y, "silu")


@triton.jit
def _convolve(
    x, history, qk, out, packed, taps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr, TOKENS: tl.constexpr, PIECES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Makes the long spans' V, and their Q and K of unit length."""
    let_next_start(PDL)
    OWN: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    UNITS: tl.constexpr = 2 * KEY_HEADS + HEADS
    columns = tl.arange(0, WIDTH)[None, :]
    for job in range(tl.program_id(0), tl.load(packed + 2) * PIECES * UNITS, tl.num_programs(0)):
        first, count, read, offset = _tile(packed, job // UNITS // PIECES)
        unit, at = job % UNITS, offset + job // UNITS % PIECES * TOKENS + tl.arange(0, TOKENS)
        live, tokens = (at < count)[:, None], (first + at).to(tl.int64)[:, None]
        head = tl.where(unit < 2 * KEY_HEADS, unit % KEY_HEADS * (HEADS // KEY_HEADS), unit - 2 * KEY_HEADS)
        q, _, v = _sources(
            x, history, first, read, head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS, STRIDE
        )
        wait(PDL)
        if unit < 2 * KEY_HEADS:
            is_key = unit // KEY_HEADS  # whose columns follow the queries'
            shift = is_key * (KEY_HEADS * KEY_SIZE)
            source = q[0] + shift, q[1] + is_key * KEY_SIZE, q[2], q[3] + shift
            y = _unit(_convolve_many(source, columns < KEY_SIZE, taps, at, live, TAPS, STRIDE, OWN, CHANNELS))
            tl.store(
                qk + (tokens * (2 * KEY_HEADS) + unit) * KEY_SIZE + columns, y, live & (columns < KEY_SIZE)
            )
        else:
            y = _convolve_many(v, columns < VALUE_SIZE, taps, at, live, TAPS, STRIDE, OWN, CHANNELS)
            tl.store(out + (tokens * HEADS + head) * VALUE_SIZE + columns, y, live & (columns < VALUE_SIZE))
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _dot(a, b, start=None):
    return tl.dot(a, b, start, input_precision="tf32x3")


@triton.jit
def _invert(lower, DTYPE: tl.constexpr):
    """(I + lower)^-1, from the inverses of ever larger blocks on the diagonal.

    A series in powers of `lower` would take as many products, but its terms explode when the keys are alike.
    """
    SIZE: tl.constexpr = lower.shape[0]
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(rows == columns, 1, tl.where(rows // 2 == columns // 2, -lower, 0))
    lower = lower.to(DTYPE)
    for level in tl.static_range(1, 6):
        if 1 << level < SIZE:
            joining = tl.where((rows ^ columns) >> level == 1, -lower, 0).to(DTYPE)
            narrow = inverse.to(DTYPE)
            inverse = _dot(_dot(narrow, joining).to(DTYPE), narrow, inverse)
    return inverse


@triton.jit
def _solve(
    x, qk, out, w, scores, log_decays, packed, rates, step_bias,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr, CHUNK: tl.constexpr, PIECES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """All that one chunk of one head can do without the state."""
    let_next_start(PDL)
    DTYPE: tl.constexpr = x.dtype.element_ty
    rows, columns = tl.arange(0, CHUNK), tl.arange(0, WIDTH)[None, :]
    for job in range(tl.program_id(0), tl.load(packed + 2) * PIECES * HEADS, tl.num_programs(0)):
        first, count, _, offset = _tile(packed, job // HEADS // PIECES)
        head, start = job % HEADS, offset + job // HEADS % PIECES * CHUNK
        token, live = (first + start).to(tl.int64), start + rows < count
        place, places = token * HEADS + head, rows[:, None] * HEADS
        in_key, in_value = live[:, None] & (columns < KEY_SIZE), live[:, None] & (columns < VALUE_SIZE)
        wait(PDL)

        of_q = qk + (token * (2 * KEY_HEADS) + head // (HEADS // KEY_HEADS)) * KEY_SIZE
        cells = rows[:, None] * (2 * KEY_HEADS * KEY_SIZE) + columns
        q, k = tl.load(of_q + cells, in_key, 0), tl.load(of_q + KEY_HEADS * KEY_SIZE + cells, in_key, 0)
        gates = x + token * STRIDE + (2 * KEY_HEADS * KEY_SIZE + 2 * HEADS * VALUE_SIZE) + rows * STRIDE
        beta, log_decay = _gates(gates, live, head, rates, step_bias, HEADS)
        so_far = tl.cumsum(log_decay, 0)
        tl.store(log_decays + place + rows * HEADS, so_far, live)
        earlier = rows[:, None] >= rows[None, :]
        between = tl.exp(tl.where(earlier, so_far[:, None] - so_far[None, :], -float("inf")))
        within = _dot(q, tl.trans(k)) * between
        tl.store(scores + place * CHUNK + (places * CHUNK + rows[None, :]), within, live[:, None])

        lower = tl.where(rows[:, None] > rows[None, :], _dot(k, tl.trans(k)) * between * beta[:, None], 0)
        # Its entries are at most about 1, so float16 holds them, and three bits better than bfloat16.
        inverse = _invert(lower, tl.float32 if tl.float32 == DTYPE else tl.float16) * beta[None, :]
        solved = _dot((inverse * tl.exp(so_far)[None, :]).to(DTYPE), k)
        tl.store(w + place * KEY_SIZE + (places * KEY_SIZE + columns), solved, in_key)
        of_v = out + place * VALUE_SIZE + (places * VALUE_SIZE + columns)
        tl.store(of_v, _dot(inverse.to(DTYPE), tl.load(of_v, in_value, 0)), in_value)
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _scan(
    x, recurrence, history, qk, out, w, scores, log_decays, packed,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr, CHUNK: tl.constexpr, VALUES: tl.constexpr,
    PIECES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Carries some columns of one head's state through a long span's chunks."""
    let_next_start(PDL)
    DTYPE: tl.constexpr = x.dtype.element_ty
    CELLS: tl.constexpr = KEY_SIZE * VALUE_SIZE
    rows, keys = tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH)[None, :]
    for job in range(tl.program_id(0), tl.load(packed + 1) * HEADS * PIECES, tl.num_programs(0)):
        first, count, read, write = _item(packed + 4, tl.load(packed) + job // PIECES // HEADS)
        head, values = job // PIECES % HEADS, job % PIECES * VALUES + tl.arange(0, VALUES)[None, :]
        cells, inside = (
            tl.trans(keys) * VALUE_SIZE + values,
            (tl.trans(keys) < KEY_SIZE) & (values < VALUE_SIZE),
        )
        wait(PDL)
        state = tl.load(
            recurrence + (read.to(tl.int64) * HEADS + head) * CELLS + cells, inside & (read >= 0), 0
        )
        for start in range(0, count, CHUNK):
            live, tokens = start + rows < count, (first + start + rows).to(tl.int64)
            places, in_key, in_value = (
                tokens * HEADS + head,
                live & (keys < KEY_SIZE),
                live & (values < VALUE_SIZE),
            )
            of_q = qk + (tokens * (2 * KEY_HEADS) + head // (HEADS // KEY_HEADS)) * KEY_SIZE + keys
            so_far = tl.load(log_decays + places, live, 0)
            whole = tl.load(log_decays + (first + tl.minimum(start + CHUNK, count) - 1) * HEADS + head)
            result, narrow = out + places * VALUE_SIZE + values, state.to(DTYPE)
            known = _dot(tl.load(w + places * KEY_SIZE + keys, in_key, 0), narrow)
            corrections = tl.load(result, in_value, 0).to(tl.float32) - known
            k = tl.trans(tl.load(of_q + KEY_HEADS * KEY_SIZE, in_key, 0))
            state = _dot(k, (corrections * tl.exp(whole - so_far)).to(DTYPE), state * tl.exp(whole))
            y = _dot(tl.load(of_q, in_key, 0), narrow) * tl.exp(so_far)
            y = _dot(tl.load(scores + places * CHUNK + tl.trans(rows), live, 0), corrections.to(DTYPE), y)
            tl.store(result, y * KEY_SIZE**-0.5, in_value)
        tl.store(recurrence + (write.to(tl.int64) * HEADS + head) * CELLS + cells, state, inside)
        if job % PIECES == 0:
            sources = _sources(
                x, history, first, read, head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS, STRIDE
            )
            targets = _sources(
                x, history, first, write, head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS, STRIDE
            )
            _remember(sources, targets, count, KEY_SIZE, VALUE_SIZE, WIDTH, TAPS, STRIDE)
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _normalize(
    x, out, packed, gain, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The gated norm of the long spans, of whose heads no program of the scan has all the columns."""
    let_next_start(PDL)
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    values = tl.arange(0, WIDTH)[None, :]
    gains = tl.load(gain + values, values < VALUE_SIZE, 0).to(tl.float32)
    for job in range(tl.program_id(0), tl.load(packed + 2) * HEADS, tl.num_programs(0)):
        first, count, _, offset = _tile(packed, job // HEADS)
        at, columns = offset + tl.arange(0, _TILE)[:, None], job % HEADS * VALUE_SIZE + values
        tokens, inside = (first + at).to(tl.int64), (at < count) & (values < VALUE_SIZE)
        wait(PDL)
        z = tl.load(x + tokens * STRIDE + CHANNELS + columns, inside, 0)
        result = out + tokens * (HEADS * VALUE_SIZE) + columns
        y = tl.load(result, inside, 0).to(tl.float32)
        tl.store(result, _gated_norm(y, z, gains, eps, VALUE_SIZE), inside)
    if tl.program_id(0) == 0:
        wait(PDL)
