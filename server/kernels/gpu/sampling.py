"""Sampling: the argmax of score + temperature * Gumbel noise, among the scores that reach a cut.

Top-k, top-p and min-p all come down to that one cut, which bisection finds without a sort. Scores are
recomputed from the logits in every pass and never stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import interface
from ..interface import RowState
from .launch import let_next_start, run, wait

_WORDS = tl.constexpr(interface.SAMPLING_WORDS)
_FIELDS = [tl.constexpr(at) for at in range(interface.SAMPLING_WORDS)]
_ROW, _, _POSITION, _PENALIZED, _HIDE_STOPS, _MASKED, _SEED_LOW, _SEED_HIGH, _TOP_K = _FIELDS[:9]
_TEMPERATURE, _TOP_P, _MIN_P, _REPETITION, _PRESENCE, _FREQUENCY = _FIELDS[9:]
_IN_PROMPT = tl.constexpr(interface.IN_PROMPT)
_IS_STOP = tl.constexpr(interface.IS_STOP)
_GENERATED = tl.constexpr(interface.GENERATED)
_LARGEST = tl.constexpr(interface.LARGEST_SCORE)
_INF = tl.constexpr(float("inf"))
_HOPELESS = tl.constexpr(32.0)  # temperatures below the best score; the noise spans less than 20


def sample(logits: Tensor, params: Tensor, rows: RowState) -> Tensor:
    count, vocab = logits.shape
    block = min(4096, triton.next_power_of_2(vocab))
    blocks = triton.cdiv(vocab, block)
    cuts = logits.new_empty(count, dtype=torch.float32)
    best, winners, tokens = (
        cuts.new_empty(count, blocks),
        params.new_empty(count, blocks),
        params.new_empty(count),
    )
    inputs = (logits, params, rows.history, rows.bias, rows.masks, cuts)
    run(_find_cut, (count,), *inputs, VOCAB=vocab, BLOCK=2 * block, num_warps=16)
    run(_race, (count, blocks), *inputs, best, winners, VOCAB=vocab, BLOCK=block, num_warps=8)
    run(
        _record,
        (count,),
        params,
        best,
        winners,
        tokens,
        rows.last_tokens,
        rows.history,
        VOCAB=vocab,
        BLOCKS=blocks,
        num_warps=1,
    )
    return tokens


@triton.jit
def _number(settings, FIELD: tl.constexpr):
    return tl.load(settings + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def _scores(source, ids, VOCAB: tl.constexpr):
    """-inf for a token that is not allowed, and +inf for a NaN logit, so that it wins and is noticed."""
    logits, settings, history, bias, masks = source
    inside = ids < VOCAB
    raw = tl.load(logits + ids, inside, -_INF).to(tl.float32)
    scores = raw
    row = tl.load(settings + _ROW).to(tl.int64)
    if tl.load(settings + _PENALIZED) != 0:
        marks = tl.load(history + row * VOCAB + ids, inside, 0)
        times = marks // _GENERATED
        scores += tl.load(bias + row * VOCAB + ids, inside, 0)
        penalty = _number(settings, _REPETITION)
        seen = (times > 0) | ((marks & _IN_PROMPT) != 0)
        scores = tl.where(seen, tl.where(scores > 0, scores / penalty, scores * penalty), scores)
        scores = tl.minimum(tl.maximum(scores, -_LARGEST), _LARGEST)
        scores -= tl.where(times > 0, _number(settings, _PRESENCE), 0) + times * _number(settings, _FREQUENCY)
        scores = tl.minimum(tl.maximum(scores, -_LARGEST), _LARGEST)
        hidden = ((marks & _IS_STOP) != 0) & (tl.load(settings + _HIDE_STOPS) != 0)
        scores = tl.where(inside & ~hidden, scores, -_INF)
    if tl.load(settings + _MASKED) != 0:
        words = tl.load(masks + row * ((VOCAB + 31) // 32) + ids // 32, inside, 0)
        scores = tl.where(((words >> (ids % 32)) & 1) != 0, scores, -_INF)
    return tl.where(raw < _INF, scores, _INF)


@triton.jit
def _find_cut(
    logits,
    all_settings,
    history,
    bias,
    masks,
    cuts,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    let_next_start(PDL)
    index = tl.program_id(0)
    settings = all_settings + index * _WORDS
    source = logits + index.to(tl.int64) * VOCAB, settings, history, bias, masks
    temperature, top_k = _number(settings, _TEMPERATURE), tl.load(settings + _TOP_K)
    top_p, min_p = _number(settings, _TOP_P), _number(settings, _MIN_P)
    wait(PDL)
    cut = tl.full((), -_INF, tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        _, _, best = _measure(source, _INF, 0.0, 0.0, VOCAB, BLOCK)
        cut = best - _HOPELESS * temperature
        if top_k > 0:
            cut = _bisect(source, cut, best, top_k.to(tl.float32), 0.0, VOCAB, BLOCK)
        if top_p < 1:
            sharpness = 1.4426950408889634 / temperature
            mass, _, _ = _measure(source, cut, best, sharpness, VOCAB, BLOCK)
            cut = _bisect(source, cut, best, top_p * mass, sharpness, VOCAB, BLOCK)
        if min_p > 0:
            cut = tl.maximum(cut, best + temperature * tl.log(min_p))
    tl.store(cuts + index, cut)


@triton.jit
def _bisect(source, low, best, target, sharpness, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The highest cut, from `low` up, whose mass reaches the target. Each bound moves onto a real score."""
    high = best
    while low < high:
        middle = low + (high - low) * 0.5
        middle = tl.where(middle > low, middle, high)
        mass, above, below = _measure(source, middle, best, sharpness, VOCAB, BLOCK)
        low, high = tl.where(mass >= target, above, low), tl.where(mass >= target, high, below)
    return low


@triton.jit
def _measure(source, cut, best, sharpness, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The mass of the scores that reach the cut, the lowest of them, and the highest of the others.

    With a sharpness of 0 the mass is their count.
    """
    mass = tl.zeros((BLOCK,), tl.float32)
    above, below = tl.full((BLOCK,), _INF, tl.float32), tl.full((BLOCK,), -_INF, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        scores = _scores(source, first + tl.arange(0, BLOCK), VOCAB)
        reached = scores >= cut
        mass += tl.where(reached, tl.exp2((scores - best) * sharpness), 0)
        above = tl.where(reached, tl.minimum(above, scores), above)
        below = tl.where(reached, below, tl.maximum(below, scores))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _mix(x):
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _race(
    logits,
    all_settings,
    history,
    bias,
    masks,
    cuts,
    best,
    winners,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    let_next_start(PDL)
    index, block = tl.program_id(0), tl.program_id(1)
    settings = all_settings + index * _WORDS
    ids = block * BLOCK + tl.arange(0, BLOCK)
    temperature = _number(settings, _TEMPERATURE)
    wait(PDL)
    scores = _scores((logits + index.to(tl.int64) * VOCAB, settings, history, bias, masks), ids, VOCAB)
    if temperature > 0:
        first = _mix(
            tl.load(settings + _SEED_LOW).to(tl.uint32)
            ^ _mix(tl.load(settings + _POSITION).to(tl.uint32) + 1)
        )
        second = _mix(tl.load(settings + _SEED_HIGH).to(tl.uint32) + first)
        bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
        uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1 / 8388608)  # 23 bits, strictly inside (0, 1)
        scores = tl.where(
            scores < tl.load(cuts + index), -_INF, scores - temperature * tl.log(-tl.log(uniform))
        )
    top, at = tl.max(scores, 0, return_indices=True)
    tl.store(best + index * tl.num_programs(1) + block, top)
    tl.store(winners + index * tl.num_programs(1) + block, block * BLOCK + at)


@triton.jit
def _record(
    all_settings,
    best,
    winners,
    tokens,
    last_tokens,
    history,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
):
    let_next_start(PDL)
    index, blocks = tl.program_id(0), tl.arange(0, triton.next_power_of_2(BLOCKS))
    row = tl.load(all_settings + index * _WORDS + _ROW).to(tl.int64)
    penalized = tl.load(all_settings + index * _WORDS + _PENALIZED) != 0
    wait(PDL)
    top, block = tl.max(
        tl.load(best + index * BLOCKS + blocks, blocks < BLOCKS, -_INF), 0, return_indices=True
    )
    usable = tl.abs(top) < _INF
    token = tl.load(winners + index * BLOCKS + block, usable, 0)
    tl.store(tokens + index, tl.where(usable, token, -1))
    tl.store(last_tokens + row, token, row >= 0)
    tl.atomic_add(history + row * VOCAB + token, _GENERATED, penalized, sem="relaxed")
