"""Routers: from a token's logits to its experts, and their weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Picks, Routing, SigmoidRouting
from .launch import let_next_start, run, wait


def route(logits: Tensor, routing: Routing) -> Picks:
    picks = _empty_picks(logits, routing.top_k + routing.shared)
    run(
        _route, (len(logits),), logits, *picks, routing.scales, STRIDE=logits.shape[1],
        EXPERTS=routing.experts, TOP_K=routing.top_k, RENORMALIZE=routing.renormalize, SHARED=routing.shared,
        num_warps=1,
    )  # fmt: skip
    return picks


def route_by_sigmoid(logits: Tensor, routing: SigmoidRouting) -> Picks:
    picks = _empty_picks(logits, routing.top_k + routing.shared)
    run(
        _route_by_sigmoid, (len(logits),), logits, routing.bias, *picks, STRIDE=logits.shape[1],
        EXPERTS=len(routing.bias), TOP_K=routing.top_k, GROUPS=routing.groups, TOP_GROUPS=routing.top_groups,
        RENORMALIZE=routing.renormalize, SCALE=routing.scale, SHARED=routing.shared, num_warps=1,
    )  # fmt: skip
    return picks


def _empty_picks(logits: Tensor, count: int) -> Picks:
    ids = logits.new_empty(len(logits), count, dtype=torch.int32)
    return Picks(ids, torch.empty_like(ids, dtype=torch.float32))


@triton.jit
def _route(
    logits, ids, weights, scales, STRIDE: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr, SHARED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    token, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    logits, first = logits + token * STRIDE, token * (TOP_K + SHARED)
    wait(PDL)
    scores = tl.load(logits + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    if SHARED:
        tl.store(ids + first + TOP_K, EXPERTS)
        tl.store(weights + first + TOP_K, tl.sigmoid(tl.load(logits + EXPERTS).to(tl.float32)))
    odds = tl.exp(scores - tl.max(scores))
    # Padding may be NaN. It must still pick TOP_K different experts that exist. Floats that are not negative
    # are in the order of their bits, and a warp finds the largest integer in one instruction.
    left = tl.where(experts < EXPERTS, tl.where(odds >= 0, odds, 0).to(tl.int32, bitcast=True), -1)
    rank = tl.full(experts.shape, -1, tl.int32)
    for nth in tl.static_range(TOP_K):
        best = experts == tl.min(tl.where(left == tl.max(left), experts, EXPERTS))
        rank, left = tl.where(best, nth, rank), tl.where(best, -1, left)
    chosen = rank >= 0
    tl.store(ids + first + rank, experts, chosen)
    odds /= tl.sum(tl.where(chosen, odds, 0) if RENORMALIZE else odds)
    if scales is not None:
        odds *= tl.load(scales + experts, experts < EXPERTS, 0)
    tl.store(weights + first + rank, odds, chosen)


@triton.jit
def _route_by_sigmoid(
    logits, bias, ids, weights, STRIDE: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, RENORMALIZE: tl.constexpr, SCALE: tl.constexpr,
    SHARED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    SIZE: tl.constexpr = EXPERTS // GROUPS
    groups, members = tl.arange(0, triton.next_power_of_2(GROUPS)), tl.arange(0, triton.next_power_of_2(SIZE))
    experts = groups[:, None] * SIZE + members[None, :]
    allowed = (groups < GROUPS)[:, None] & (members < SIZE)[None, :]
    token = tl.program_id(0)
    first, scores = token * (TOP_K + SHARED), tl.load(bias + experts, allowed, 0)
    wait(PDL)
    odds = tl.sigmoid(tl.load(logits + token * STRIDE + experts, allowed, 0).to(tl.float32))
    # Padding may be NaN. It must still pick TOP_K different experts that exist.
    scores = tl.where(allowed, scores + tl.where(odds >= 0, odds, 0), -float("inf"))
    if TOP_GROUPS < GROUPS:
        best, place = tl.max(scores, 1, return_indices=True)
        sums = best + tl.max(tl.where(members[None, :] == place[:, None], -float("inf"), scores), 1)
        allowed &= (_ranks(sums, groups, groups < GROUPS, TOP_GROUPS) >= 0)[:, None]
    rank = _ranks(scores, experts, allowed, TOP_K)
    if RENORMALIZE:
        odds /= tl.sum(tl.where(rank >= 0, odds, 0)) + 1e-20
    tl.store(ids + first + rank, experts, rank >= 0)
    tl.store(weights + first + rank, odds * SCALE, rank >= 0)
    if SHARED:
        tl.store(ids + first + TOP_K, EXPERTS)
        tl.store(weights + first + TOP_K, 1.0)


@triton.jit
def _ranks(scores, numbers, allowed, COUNT: tl.constexpr):
    """The places of the COUNT best that are allowed, and -1 for the others. The lower number wins a tie."""
    LOWEST: tl.constexpr = -(2**31)
    bits = scores.to(tl.int32, bitcast=True)
    # These integers are in the floats' order, and a warp finds the largest in one instruction.
    left = tl.where(allowed, tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), LOWEST + 1), LOWEST)
    rank = tl.full(scores.shape, -1, tl.int32)
    for nth in tl.static_range(COUNT):
        top = left == tl.max(left)
        best = top & (numbers == tl.min(tl.where(top, numbers, 2**31 - 1)))
        rank, left = tl.where(best, nth, rank), tl.where(best, LOWEST, left)
    return rank
