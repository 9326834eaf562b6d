"""Routers: from a token's logits to its experts, and their weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Picks, Routing
from .launch import let_next_start, run, wait


def route(logits: Tensor, routing: Routing) -> Picks:
    ids = logits.new_empty(len(logits), routing.top_k + routing.shared, dtype=torch.int32)
    picks = Picks(ids, torch.empty_like(ids, dtype=torch.float32))
    run(
        _route, (len(logits),), logits, *picks, STRIDE=logits.shape[1], EXPERTS=routing.experts,
        TOP_K=routing.top_k, RENORMALIZE=routing.renormalize, SHARED=routing.shared, num_warps=1,
    )  # fmt: skip
    return picks


@triton.jit
def _route(
    logits, ids, weights, STRIDE: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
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
    tl.store(
        weights + first + rank, odds / tl.sum(tl.where(chosen, odds, 0) if RENORMALIZE else odds), chosen
    )
