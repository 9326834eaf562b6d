"""Attention in torch: spans of a similar shape gather their slots and go through one batched call."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..interface import Heads, Ints, Scoring, Spans
from .dot_product import dot_product_attention


@dataclass(frozen=True)
class Group:
    """B spans of Q queries each, padded to K keys. What its layers have in common is computed once."""

    tokens: Tensor  # [B * Q]
    slots: Tensor  # [B * K]
    first_slot: int | None  # if the slots are consecutive, so that they can be read where they lie
    positions: Ints  # [B, Q]
    keys: Ints  # [B, K]: their positions
    last_keys: Ints  # [B, Q]: the last position that each query sees
    _masks: dict[tuple[int, int, torch.dtype], Tensor | None] = field(default_factory=dict)

    @cached_property
    def distances(self) -> Tensor:
        """[B, 1, Q, K]: key position - query position."""
        return torch.from_numpy(self.keys[:, None, None, :] - self.positions[:, None, :, None])

    def mask(self, window: int, repeats: int, dtype: torch.dtype) -> Tensor | None:
        """[B, 1, repeats * Q, K], to add to the scores: -inf hides a key. None if all are visible."""
        if (window, repeats, dtype) not in self._masks:
            hidden = self.keys[:, None, :] > self.last_keys[:, :, None]
            if window:
                hidden |= self.keys[:, None, :] <= self.positions[:, :, None] - window
            mask = None
            if hidden.any():
                mask = torch.where(torch.from_numpy(hidden), -torch.inf, 0).to(dtype)
                mask = mask[:, None].repeat(1, 1, repeats, 1)
            self._masks[window, repeats, dtype] = mask
        return self._masks[window, repeats, dtype]


def pack_spans(spans: Spans, heads: Heads, size: int) -> Ints:
    columns = ([len(spans.rows)], spans.rows, spans.counts, spans.first_keys, spans.end_keys)
    return np.concatenate(columns, dtype=np.int32)


def packed_spans_limit(heads: Heads, size: int) -> int:
    return 1 + 4 * size


def plan_attention(
    packed: Tensor, table: Tensor, positions: Tensor, heads: Heads, causal: bool
) -> list[Group]:
    words = packed.numpy()
    rows, counts, first_keys, end_keys = words[1 : 1 + 4 * words[0]].reshape(4, -1)
    first_tokens = counts.cumsum() - counts
    # Within a group, lengths differ by less than a factor of two, which bounds the padding.
    members: dict[tuple[int, int], list[int]] = defaultdict(list)
    for span, (count, length) in enumerate(
        zip(counts.tolist(), (end_keys - first_keys).tolist(), strict=True)
    ):
        members[count, max(length, 64).bit_length()].append(span)

    groups = []
    for (count, _), spans in members.items():
        first, last = first_keys[spans, None], end_keys[spans, None] - 1
        tokens = first_tokens[spans, None] + np.arange(count)
        keys = first + np.arange((last - first).max() + 1, dtype=np.int32)
        # Padding repeats the last real slot: an unwritten one may hold NaN, which no mask removes.
        slots = table.numpy()[rows[spans, None], np.minimum(keys, last)].ravel()
        own = positions.numpy()[tokens]
        groups.append(
            Group(
                tokens=torch.from_numpy(tokens.ravel()),
                slots=torch.from_numpy(slots),
                first_slot=int(slots[0]) if (np.diff(slots) == 1).all() else None,
                positions=own,
                keys=keys,
                last_keys=own if causal else last.repeat(count, axis=1),
            )
        )
    return groups


def attend(queries: Tensor, cache: Tensor, plan: list[Group], scoring: Scoring) -> Tensor:
    if len(plan) == 1:
        return _attend_group(queries, cache, plan[0], scoring)
    out = queries.new_empty(len(queries), queries[0].numel())
    for group in plan:
        mixed = _attend_group(queries.index_select(0, group.tokens), cache, group, scoring)
        out.index_copy_(0, group.tokens, mixed)
    return out


def _attend_group(queries: Tensor, cache: Tensor, group: Group, scoring: Scoring) -> Tensor:
    """Takes [B * Q, H, D] and returns [B * Q, H * D].

    The R query heads of one key head go in as R * Q queries of a single head, so that keys are read once.
    """
    batch, count = group.positions.shape
    _, heads, size = queries.shape
    kv_heads = cache.shape[2]
    repeats = heads // kv_heads
    if count > 1:
        queries = queries.view(batch, count, heads, size).transpose(1, 2)
    q = queries.reshape(batch, kv_heads, repeats * count, size)
    k, v = _keys_and_values(cache, group, q.dtype)
    mask = group.mask(scoring.window, repeats, q.dtype)
    if scoring.softcap or scoring.slopes is not None or scoring.distance_bias is not None:
        mixed = _attend_explicitly(q, k, v, group.distances, mask, scoring)
    else:
        mixed = dot_product_attention(q, k, v, mask, scoring.scale)
    if count > 1:
        mixed = mixed.unflatten(2, (repeats, count)).permute(0, 3, 1, 2, 4)
    return mixed.reshape(batch * count, heads * size)


def _keys_and_values(cache: Tensor, group: Group, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Each is [B, G, K, D]."""
    batch, length = group.keys.shape
    _, _, kv_heads, size = cache.shape
    if group.first_slot is None or cache.dtype != dtype:
        # Along the first axis, index_select uses every core.
        gathered = (half.index_select(0, group.slots).to(dtype) for half in cache.unbind())
        return tuple(half.view(batch, length, kv_heads, size).transpose(1, 2) for half in gathered)
    half, slot, head, _ = cache.stride()
    shape, strides = (batch, kv_heads, length, size), (length * slot, head, slot, 1)
    start = cache.storage_offset() + group.first_slot * slot
    return cache.as_strided(shape, strides, start), cache.as_strided(shape, strides, start + half)


def _attend_explicitly(
    q: Tensor, k: Tensor, v: Tensor, distances: Tensor, mask: Tensor | None, scoring: Scoring
) -> Tensor:
    scores = (q.float() @ k.float().mT).mul_(scoring.scale)  # [B, G, R * Q, K]
    if scoring.softcap:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    by_head = scores.view(len(scores), -1, *distances.shape[2:])  # [B, H, Q, K]
    if scoring.slopes is not None:
        by_head += scoring.slopes[:, None, None] * distances
    if scoring.distance_bias is not None:
        reach = scoring.distance_bias.shape[1] // 2
        by_head += scoring.distance_bias[:, distances[:, 0].clamp(-reach, reach) + reach].transpose(0, 1)
    if mask is not None:
        scores += mask
    return (scores.softmax(-1) @ v.float()).to(q.dtype)
