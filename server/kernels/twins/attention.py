"""Attention in torch: spans of a similar shape gather their slots and go through one batched call."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import Heads, Ints, Scoring, Spans


@dataclass(frozen=True)
class Group:
    """B spans of Q queries each, padded to K keys."""

    tokens: Tensor  # [B * Q]
    slots: Tensor  # [B * K]
    distances: Tensor  # [B, 1, Q, K]: key position - query position
    visible: Tensor  # [B, 1, Q, K]


def pack_spans(spans: Spans, heads: Heads, size: int) -> Ints:
    columns = ([len(spans.rows)], spans.rows, spans.counts, spans.first_keys, spans.end_keys)
    return np.concatenate(columns, dtype=np.int32)


def packed_spans_limit(heads: Heads, size: int) -> int:
    return 1 + 4 * size


def plan_attention(
    packed: Tensor, table: Tensor, positions: Tensor, heads: Heads, causal: bool
) -> list[Group]:
    rows, counts, first_keys, end_keys = packed[1 : 1 + 4 * int(packed[0])].view(4, -1)
    first_tokens = counts.cumsum(0) - counts
    # Within a group, lengths differ by less than a factor of two, which bounds the padding.
    members: dict[tuple[int, int], list[int]] = defaultdict(list)
    for span, (count, length) in enumerate(
        zip(counts.tolist(), (end_keys - first_keys).tolist(), strict=True)
    ):
        members[count, max(length, 64).bit_length()].append(span)

    groups = []
    for (count, _), spans in members.items():
        first, end = first_keys[spans, None], end_keys[spans, None]
        tokens = first_tokens[spans, None] + torch.arange(count, device=packed.device)
        keys = first + torch.arange(int((end - first).max()), device=packed.device, dtype=torch.int32)
        # Padding repeats the last real slot: an unwritten one may hold NaN, which no mask removes.
        slots = table[rows[spans, None], torch.minimum(keys, end - 1)]
        distances = keys[:, None, None, :] - positions[tokens][:, None, :, None]
        visible = distances <= 0 if causal else (keys < end)[:, None, None, :].expand_as(distances)
        groups.append(Group(tokens.flatten(), slots.flatten(), distances, visible))
    return groups


def attend(queries: Tensor, cache: Tensor, plan: list[Group], scoring: Scoring) -> Tensor:
    _, heads, size = queries.shape
    out = queries.new_empty(len(queries), heads * size)
    for group in plan:
        batch, _, count, length = group.visible.shape
        q = queries.index_select(0, group.tokens).view(batch, count, heads, size).transpose(1, 2)
        k, v = (
            half.index_select(0, group.slots).to(q.dtype).view(batch, length, -1, size).transpose(1, 2)
            for half in cache
        )
        visible = group.visible & (group.distances > -scoring.window) if scoring.window else group.visible
        if scoring.softcap or scoring.slopes is not None or scoring.distance_bias is not None:
            mixed = _attend_explicitly(q, k, v, group.distances, visible, scoring)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, visible, scale=scoring.scale, enable_gqa=True)
        out.index_copy_(0, group.tokens, mixed.transpose(1, 2).reshape(batch * count, -1))
    return out


def _attend_explicitly(
    q: Tensor, k: Tensor, v: Tensor, distances: Tensor, visible: Tensor, scoring: Scoring
) -> Tensor:
    """q is [B, H, Q, D]; k and v are [B, G, K, D]."""
    batch, heads, count, size = q.shape
    scores = q.float().reshape(batch, k.shape[1], -1, size) @ k.float().mT
    scores = scores.view(batch, heads, count, -1) * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if scoring.slopes is not None:
        scores += scoring.slopes[:, None, None] * distances
    if scoring.distance_bias is not None:
        reach = scoring.distance_bias.shape[1] // 2
        scores += scoring.distance_bias[:, distances[:, 0].clamp(-reach, reach) + reach].transpose(0, 1)
    weights = scores.masked_fill_(~visible, -torch.inf).softmax(-1)
    return (weights.reshape(batch, k.shape[1], -1, k.shape[2]) @ v.float()).view(q.shape).to(q.dtype)
