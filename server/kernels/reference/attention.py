"""Attention in torch: spans of a similar shape gather their slots and go through one batched call."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import Heads, Ints, Scoring, Spans
from .dot_product import dot_product_attention


@dataclass(frozen=True)
class Group:
    """B spans of Q queries each, padded to K keys. What its layers have in common is computed once."""

    heads: Heads
    tokens: Tensor  # [B * Q]
    slots: Tensor  # [B * K]
    first_slot: int | None  # if the slots are consecutive, so that they can be read where they lie
    positions: Ints  # [B, Q]
    keys: Ints  # [B, K]: their positions
    last_keys: Ints  # [B, Q]: the last position that each query sees
    _masks: dict[tuple[int, torch.dtype], Tensor | None] = field(default_factory=dict)

    @cached_property
    def distances(self) -> Tensor:
        """[B, 1, Q, K]: key position - query position."""
        return torch.from_numpy(self.keys[:, None, None, :] - self.positions[:, None, :, None])

    @cached_property
    def places(self) -> tuple[Tensor, Tensor, Tensor]:
        """Rows of keys or values [S * G, D]: [B * G * K] by key head, [B * H * K] by query head, and the
        [B * H] offsets at which each query head's begin.
        """
        batch, length = self.keys.shape
        places = (
            self.slots.view(batch, 1, length).long() * self.heads.kv + torch.arange(self.heads.kv)[:, None]
        )
        repeated = places.repeat_interleave(self.heads.query // self.heads.kv, dim=1).view(-1)
        return places.view(-1), repeated, torch.arange(0, len(repeated), length)

    def mask(self, window: int, dtype: torch.dtype) -> Tensor | None:
        """[B, 1, R * Q, K], to add to the scores: -inf hides a key. None if all are visible."""
        if (window, dtype) not in self._masks:
            hidden = self.keys[:, None, :] > self.last_keys[:, :, None]
            if window:
                hidden |= self.keys[:, None, :] <= self.positions[:, :, None] - window
            mask = None
            if hidden.any():
                mask = torch.where(torch.from_numpy(hidden), -torch.inf, 0).to(dtype)
                mask = mask[:, None].repeat(1, 1, self.heads.query // self.heads.kv, 1)
            self._masks[window, dtype] = mask
        return self._masks[window, dtype]


def pack_spans(spans: Spans, heads: Heads, size: int, causal: bool) -> Ints:
    columns = ([len(spans.rows)], spans.rows, spans.counts, spans.first_keys, spans.end_keys)
    return np.concatenate(columns, dtype=np.int32)


def packed_spans_limit(heads: Heads, size: int) -> int:
    return 1 + 4 * size


def plan_attention(
    packed: Tensor, table: Tensor, positions: Tensor, heads: Heads, causal: bool, bounds: Tensor | None = None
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
                heads=heads,
                tokens=torch.from_numpy(tokens.ravel()),
                slots=torch.from_numpy(slots),
                first_slot=int(slots[0]) if (np.diff(slots) == 1).all() else None,
                positions=own,
                keys=keys,
                last_keys=(own if bounds is None else bounds.numpy()[tokens])
                if causal
                else last.repeat(count, axis=1),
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
    if count == 1 and group.first_slot is None and cache.dtype == q.dtype:
        mixed = _attend_scattered(q, cache, group, scoring)
    else:
        k, v = _keys_and_values(cache, group, q.dtype)
        if scoring.softcap or any(
            t is not None for t in (scoring.slopes, scoring.distance_bias, scoring.sinks)
        ):
            mixed = (_weights(q, k, group, scoring) @ v.float()).to(q.dtype)
        else:
            mixed = dot_product_attention(q, k, v, group.mask(scoring.window, q.dtype), scoring.scale)
    if count > 1:
        mixed = mixed.unflatten(2, (repeats, count)).permute(0, 3, 1, 2, 4)
    return mixed.reshape(batch * count, heads * size)


def _attend_scattered(q: Tensor, cache: Tensor, group: Group, scoring: Scoring) -> Tensor:
    """With one token a span, gathering values costs more than using them, so they are summed in place."""
    batch, kv_heads, _, size = q.shape
    keys, values = cache.view(2, -1, size).unbind()
    gathered, bags, starts = group.places
    k = keys.index_select(0, gathered).view(batch, kv_heads, -1, size)
    weights = _weights(q, k, group, scoring).to(q.dtype).view(-1)
    return F.embedding_bag(bags, values, starts, mode="sum", per_sample_weights=weights)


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


def _weights(q: Tensor, k: Tensor, group: Group, scoring: Scoring) -> Tensor:
    """[B, G, R * Q, K] float32: each key's share in each query's result."""
    scores = (q.float() @ k.float().mT).mul_(scoring.scale)
    if scoring.softcap:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    by_head = scores.view(len(scores), group.heads.query, -1, scores.shape[3])  # [B, H, Q, K]
    if scoring.slopes is not None:
        by_head += scoring.slopes[:, None, None] * group.distances
    if scoring.distance_bias is not None:
        reach = scoring.distance_bias.shape[1] // 2
        by_head += scoring.distance_bias[:, group.distances[:, 0].clamp(-reach, reach) + reach].transpose(
            0, 1
        )
    if (mask := group.mask(scoring.window, torch.float32)) is not None:
        scores += mask
    if scoring.sinks is None:
        return scores.softmax(-1)
    total = torch.logaddexp(by_head.logsumexp(-1, keepdim=True), scoring.sinks[:, None, None])
    return by_head.sub_(total).exp_().view_as(scores)
