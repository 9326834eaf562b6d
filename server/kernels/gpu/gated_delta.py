"""The gated delta rule. A decode is one fused kernel, and a prompt is solved a chunk at a time.

Within a chunk, let G be the running sum of the log decays, and S the state before it. The tokens' corrections
to the state are then U - W S, where (I + A) [W, U] = beta [exp(G) K, V], and A is the part of
beta exp(G_i - G_j) K K^T below the diagonal. W and U need no state, so only the scan is sequential.

The packed form is: the numbers of short spans, long spans and tiles, then those items, four words each.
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
from .launch import let_next_start, run, wait

# A span: first token, tokens, the state that it reads, the one that it writes.
# A tile: its long span's first token, tokens and state to read, and its own offset in that span.
_TILE_TOKENS = 64
_TILE = tl.constexpr(_TILE_TOKENS)
_L2_EPS = tl.constexpr(L2_EPS)
_RECURRENT_ONLY = 16  # batches up to this size save the launches of the chunked kernels
_MOST_PROGRAMS = 4096


@dataclass(frozen=True)
class Plan:
    packed: Tensor
    rows: int  # no step has more spans


class Blocks(NamedTuple):
    chunk: int  # tokens
    solve_warps: int
    values: int  # columns of the state that one program of the scan carries
    scan_warps: int
    scan_stages: int
    step_warps: int


def packed_states_limit(size: int) -> int:
    return 4 + 4 * (size + size // _TILE_TOKENS + 1)  # a long span has two tokens or more


def pack_states(counts: Ints, states: Ints, size: int) -> Ints:
    spans = np.column_stack((counts.cumsum() - counts, counts, *states))
    is_long = counts > (1 if size > _RECURRENT_ONLY else size)
    short, long = spans[~is_long], spans[is_long]
    long = long[np.argsort(-long[:, 1])]  # the longest scan decides when the kernel ends
    tiles = [(*span[:3], offset) for span in long.tolist() for offset in range(0, span[1], _TILE_TOKENS)]
    parts = ([len(short), len(long), len(tiles), 0], short.ravel(), long.ravel(), np.ravel(tiles))
    return np.concatenate(parts, dtype=np.int32, casting="unsafe")


def plan_states(packed: Tensor, rows: int) -> Plan:
    return Plan(packed, rows)


def choose_blocks(itemsize: int) -> Blocks:
    if itemsize > 2:
        return Blocks(16, 4, values=32, scan_warps=4, scan_stages=1, step_warps=8)
    return Blocks(64, 8, values=32, scan_warps=4, scan_stages=3 if launch.card().hopper else 1, step_warps=8)


def gated_delta(x: Tensor, recurrence: Tensor, history: Tensor, plan: Plan, rule: DeltaRule) -> Tensor:
    count, (_, heads, key_size, value_size) = len(x), recurrence.shape
    out, blocks = x.new_empty(count, heads * value_size), choose_blocks(x.element_size())
    key_width, value_width = (max(16, triton.next_power_of_2(size)) for size in (key_size, value_size))
    shape = {
        "KEY_HEADS": rule.key_heads, "HEADS": heads, "KEY_SIZE": key_size, "VALUE_SIZE": value_size,
        "KEY_WIDTH": key_width, "VALUE_WIDTH": value_width, "TAPS": len(rule.taps), "STRIDE": x.stride(0),
    }  # fmt: skip
    spans = min(count, plan.rows)
    run(
        _step, (min(_MOST_PROGRAMS, spans * heads),), x, recurrence, history, out, plan.packed,
        rule.taps, rule.rates, rule.step_bias, rule.norm.weight, rule.norm.eps, **shape,
        num_warps=blocks.step_warps, num_stages=1,
    )  # fmt: skip
    if count <= _RECURRENT_ONLY:
        return out

    # By token and head: exp(G) Q, exp(last G - G) K and W; then the scores Q K^T within the chunk; then G.
    # U lies in `out`, where the scan replaces it with the result.
    by_key, scores = x.new_empty(count, heads, 3, key_size), x.new_empty(count, heads, blocks.chunk)
    solved = (out, by_key, scores, x.new_empty(count, heads, dtype=torch.float32), plan.packed)
    tiles, values = count // _TILE_TOKENS + 4, min(blocks.values, value_width)
    run(
        _solve, (min(_MOST_PROGRAMS, tiles * heads),), x, history, *solved, rule.taps, rule.rates,
        rule.step_bias, **shape, CHUNK=blocks.chunk, PIECES=_TILE_TOKENS // blocks.chunk,
        num_warps=blocks.solve_warps, num_stages=1,
    )  # fmt: skip
    run(
        _scan, (min(tiles, 8) * heads * (value_width // values),), x, recurrence, history, *solved, **shape,
        CHUNK=blocks.chunk, VALUES=values, num_warps=blocks.scan_warps, num_stages=blocks.scan_stages,
    )  # fmt: skip
    run(
        _normalize, (min(_MOST_PROGRAMS, tiles * heads),), x, out, plan.packed, rule.norm.weight,
        rule.norm.eps, **shape, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit
def _item(items, index):
    item = items + 4 * index
    return tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)


@triton.jit
def _channels(
    head, PART: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """A head's q (0), k (1) or v (2): its columns in the input and in its history, and their mask."""
    columns = tl.arange(0, WIDTH)[None, :]
    if PART < 2:
        first = (PART * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE
    else:
        first = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE
    return first + columns, PART * KEY_SIZE + columns, columns < (KEY_SIZE if PART < 2 else VALUE_SIZE)


@triton.jit
def _inputs(source, channels, at, live, TAPS: tl.constexpr, STRIDE: tl.constexpr, OWN: tl.constexpr):
    """The inputs at these offsets in a span. Those before its start are in its history, or are zero."""
    x, history, has_history = source
    columns, own_columns, inside = channels
    at, inside = at[:, None], live[:, None] & inside
    now = tl.load(x + at * STRIDE + columns, inside & (at >= 0), 0)
    before = tl.load(history + (TAPS - 1 + at) * OWN + own_columns, inside & (at < 0) & has_history, 0)
    return tl.where(at >= 0, now, before)


@triton.jit
def _source(
    x,
    history,
    first,
    read,
    head,
    HEADS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    OWN: tl.constexpr,
):
    return (
        x + first.to(tl.int64) * STRIDE,
        history + (read.to(tl.int64) * HEADS + head) * ((TAPS - 1) * OWN),
        read >= 0,
    )


@triton.jit
def _remember(source, target, channels, count, TAPS: tl.constexpr, STRIDE: tl.constexpr, OWN: tl.constexpr):
    """Writes the span's last inputs to a history, which may be the one that it reads."""
    rows = tl.arange(0, triton.next_power_of_2(TAPS))
    last = _inputs(source, channels, count - (TAPS - 1) + rows, rows < TAPS - 1, TAPS, STRIDE, OWN)
    tl.debug_barrier()
    tl.store(target + rows[:, None] * OWN + channels[1], last, (rows < TAPS - 1)[:, None] & channels[2])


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
    source, channels, taps, at, TAPS: tl.constexpr, STRIDE: tl.constexpr, OWN: tl.constexpr,
    CHANNELS: tl.constexpr,
):  # fmt: skip
    rows = tl.arange(0, triton.next_power_of_2(TAPS))
    weights = tl.load(taps + rows[:, None] * CHANNELS + channels[0], (rows < TAPS)[:, None] & channels[2], 0)
    inputs = _inputs(source, channels, at - (TAPS - 1) + rows, rows < TAPS, TAPS, STRIDE, OWN)
    return activate(tl.sum(inputs.to(tl.float32) * weights.to(tl.float32), 0)[None, :], "silu")


@triton.jit
def _step(
    x, recurrence, history, out, packed, taps, rates, step_bias, gain, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The convolution, gates, recurrence and gated norm of a short span, for one head, token by token."""
    let_next_start(PDL)
    OWN: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    keys, values = tl.arange(0, KEY_WIDTH)[:, None], tl.arange(0, VALUE_WIDTH)[None, :]
    cells, inside = keys * VALUE_SIZE + values, (keys < KEY_SIZE) & (values < VALUE_SIZE)
    for job in range(tl.program_id(0), tl.load(packed) * HEADS, tl.num_programs(0)):
        first, count, read, write = _item(packed + 4, job // HEADS)
        head = job % HEADS
        # No other kernel of this step touches this state, so it can be on its way before the wait.
        own = recurrence + head * (KEY_SIZE * VALUE_SIZE) + cells
        state = tl.load(own + read.to(tl.int64) * (HEADS * KEY_SIZE * VALUE_SIZE), inside & (read >= 0), 0)
        source = _source(x, history, first, read, head, HEADS, TAPS, STRIDE, OWN)
        of_q = _channels(head, 0, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, KEY_WIDTH)
        of_k = _channels(head, 1, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, KEY_WIDTH)
        of_v = _channels(head, 2, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, VALUE_WIDTH)
        gains = tl.load(gain + values, values < VALUE_SIZE, 0).to(tl.float32)
        wait(PDL)
        for at in range(count):
            row, columns = source[0] + at * STRIDE + CHANNELS, head * VALUE_SIZE + values
            z = tl.load(row + columns, values < VALUE_SIZE, 0)
            beta, log_decay = _gates(row + HEADS * VALUE_SIZE, at >= 0, head, rates, step_bias, HEADS)
            q = _convolve_one(source, of_q, taps, at, TAPS, STRIDE, OWN, CHANNELS)
            k = _convolve_one(source, of_k, taps, at, TAPS, STRIDE, OWN, CHANNELS)
            v = _convolve_one(source, of_v, taps, at, TAPS, STRIDE, OWN, CHANNELS)
            q, k = tl.trans(_unit(q)) * KEY_SIZE**-0.5, tl.trans(_unit(k))
            state *= tl.exp(log_decay)
            state += k * (beta * (v - tl.sum(state * k, 0)[None, :]))
            y = _gated_norm(tl.sum(state * q, 0)[None, :], z, gains, eps, VALUE_SIZE)
            tl.store(out + (first + at).to(tl.int64) * (HEADS * VALUE_SIZE) + columns, y, values < VALUE_SIZE)
        tl.store(own + write.to(tl.int64) * (HEADS * KEY_SIZE * VALUE_SIZE), state, inside)
        target = _source(x, history, first, write, head, HEADS, TAPS, STRIDE, OWN)[1]
        _remember(source, target, of_q, count, TAPS, STRIDE, OWN)
        _remember(source, target, of_k, count, TAPS, STRIDE, OWN)
        _remember(source, target, of_v, count, TAPS, STRIDE, OWN)
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _convolve(
    source, channels, taps, at, live,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, OWN: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    y = tl.zeros((at.shape[0], channels[0].shape[1]), tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(taps + tap * CHANNELS + channels[0], channels[2], 0).to(tl.float32)
        y += weights * _inputs(source, channels, at - (TAPS - 1) + tap, live, TAPS, STRIDE, OWN).to(
            tl.float32
        )
    return activate(y, "silu")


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
    x, history, out, by_key, scores, log_decays, packed, taps, rates, step_bias,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr,
    CHUNK: tl.constexpr, PIECES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """All that one chunk of one head can do without the state."""
    let_next_start(PDL)
    OWN: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    DTYPE: tl.constexpr = x.dtype.element_ty
    tiles = packed + 4 + 4 * (tl.load(packed) + tl.load(packed + 1))
    for job in range(tl.program_id(0), tl.load(packed + 2) * PIECES * HEADS, tl.num_programs(0)):
        first, count, read, offset = _item(tiles, job // HEADS // PIECES)
        head, rows = job % HEADS, tl.arange(0, CHUNK)
        at = offset + job // HEADS % PIECES * CHUNK + rows
        live, places = at < count, (first + at).to(tl.int64) * HEADS + head
        source = _source(x, history, first, read, head, HEADS, TAPS, STRIDE, OWN)
        wait(PDL)

        gates = source[0] + at * STRIDE + CHANNELS + HEADS * VALUE_SIZE
        beta, log_decay = _gates(gates, live, head, rates, step_bias, HEADS)
        so_far = tl.cumsum(log_decay, 0)
        tl.store(log_decays + places, so_far, live)
        between = tl.exp(
            tl.where(rows[:, None] >= rows[None, :], so_far[:, None] - so_far[None, :], -float("inf"))
        )

        keys = tl.arange(0, KEY_WIDTH)[None, :]
        own, stored = by_key + places[:, None] * (3 * KEY_SIZE) + keys, live[:, None] & (keys < KEY_SIZE)
        of_k = _channels(head, 1, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, KEY_WIDTH)
        k = _unit(_convolve(source, of_k, taps, at, live, TAPS, STRIDE, OWN, CHANNELS))
        tl.store(own + KEY_SIZE, k * tl.exp(tl.sum(log_decay) - so_far)[:, None], stored)
        k = k.to(DTYPE)
        of_q = _channels(head, 0, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, KEY_WIDTH)
        q = _unit(_convolve(source, of_q, taps, at, live, TAPS, STRIDE, OWN, CHANNELS)) * KEY_SIZE**-0.5
        tl.store(own, q * tl.exp(so_far)[:, None], stored)
        within = _dot(q.to(DTYPE), tl.trans(k)) * between
        tl.store(scores + places[:, None] * CHUNK + rows[None, :], within, live[:, None])

        lower = tl.where(rows[:, None] > rows[None, :], _dot(k, tl.trans(k)) * between * beta[:, None], 0)
        # Its entries are at most about 1, so float16 holds them, and three bits better than bfloat16.
        inverse = _invert(lower, tl.float32 if tl.float32 == DTYPE else tl.float16) * beta[None, :]
        tl.store(own + 2 * KEY_SIZE, _dot((inverse * tl.exp(so_far)[None, :]).to(DTYPE), k), stored)
        of_v = _channels(head, 2, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, VALUE_WIDTH)
        v = _convolve(source, of_v, taps, at, live, TAPS, STRIDE, OWN, CHANNELS)
        u = out + places[:, None] * VALUE_SIZE + tl.arange(0, VALUE_WIDTH)[None, :]
        tl.store(u, _dot(inverse.to(DTYPE), v.to(DTYPE)), live[:, None] & of_v[2])
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _scan(
    x, recurrence, history, out, by_key, scores, log_decays, packed,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr,
    CHUNK: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Carries some columns of one head's state through a long span's chunks."""
    let_next_start(PDL)
    OWN: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    DTYPE: tl.constexpr = x.dtype.element_ty
    PIECES: tl.constexpr = VALUE_WIDTH // VALUES
    spans = packed + 4 + 4 * tl.load(packed)
    for job in range(tl.program_id(0), tl.load(packed + 1) * HEADS * PIECES, tl.num_programs(0)):
        first, count, read, write = _item(spans, job // PIECES // HEADS)
        head, rows, keys = job // PIECES % HEADS, tl.arange(0, CHUNK), tl.arange(0, KEY_WIDTH)
        values = job % PIECES * VALUES + tl.arange(0, VALUES)[None, :]
        own = recurrence + (head * KEY_SIZE + keys[:, None]) * VALUE_SIZE + values
        inside = (keys < KEY_SIZE)[:, None] & (values < VALUE_SIZE)
        wait(PDL)
        state = tl.load(own + read.to(tl.int64) * (HEADS * KEY_SIZE * VALUE_SIZE), inside & (read >= 0), 0)
        for start in range(0, count, CHUNK):
            live = (start + rows < count)[:, None]
            places = ((first + start + rows).to(tl.int64) * HEADS + head)[:, None]
            of_keys, stored = (
                by_key + places * (3 * KEY_SIZE) + keys[None, :],
                live & (keys < KEY_SIZE)[None, :],
            )
            result, wanted = out + places * VALUE_SIZE + values, live & (values < VALUE_SIZE)
            last = (first + tl.minimum(start + CHUNK, count) - 1).to(tl.int64) * HEADS + head
            narrow = state.to(DTYPE)
            known = _dot(tl.load(of_keys + 2 * KEY_SIZE, stored, 0), narrow)
            corrections = (tl.load(result, wanted, 0).to(tl.float32) - known).to(DTYPE)
            state *= tl.exp(tl.load(log_decays + last))
            state = _dot(tl.trans(tl.load(of_keys + KEY_SIZE, stored, 0)), corrections, state)
            y = _dot(tl.load(of_keys, stored, 0), narrow)
            y = _dot(tl.load(scores + places * CHUNK + rows[None, :], live, 0), corrections, y)
            tl.store(result, y, wanted)
        tl.store(own + write.to(tl.int64) * (HEADS * KEY_SIZE * VALUE_SIZE), state, inside)
        if job % PIECES == 0:
            source = _source(x, history, first, read, head, HEADS, TAPS, STRIDE, OWN)
            target = _source(x, history, first, write, head, HEADS, TAPS, STRIDE, OWN)[1]
            for part in tl.static_range(3):
                channels = _channels(
                    head, part, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, max(KEY_WIDTH, VALUE_WIDTH)
                )
                _remember(source, target, channels, count, TAPS, STRIDE, OWN)
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _normalize(
    x, out, packed, gain, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The gated norm of the long spans, of whose heads no program of the scan has all the columns."""
    let_next_start(PDL)
    tiles, values = (
        packed + 4 + 4 * (tl.load(packed) + tl.load(packed + 1)),
        tl.arange(0, VALUE_WIDTH)[None, :],
    )
    gains = tl.load(gain + values, values < VALUE_SIZE, 0).to(tl.float32)
    for job in range(tl.program_id(0), tl.load(packed + 2) * HEADS, tl.num_programs(0)):
        first, count, _, offset = _item(tiles, job // HEADS)
        at, columns = offset + tl.arange(0, _TILE)[:, None], job % HEADS * VALUE_SIZE + values
        tokens, inside = (first + at).to(tl.int64), (at < count) & (values < VALUE_SIZE)
        wait(PDL)
        z = tl.load(
            x + tokens * STRIDE + (2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE) + columns, inside, 0
        )
        result = out + tokens * (HEADS * VALUE_SIZE) + columns
        tl.store(
            result, _gated_norm(tl.load(result, inside, 0).to(tl.float32), z, gains, eps, VALUE_SIZE), inside
        )
    if tl.program_id(0) == 0:
        wait(PDL)
