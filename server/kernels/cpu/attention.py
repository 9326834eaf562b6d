"""Gives a step's decodes to attention.c, and its prompts to prompt_attention.c or the reference."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..interface import Heads, Ints, Scoring, Spans
from ..reference.attention import Group
from ..reference.dot_product import MANY_KEYS
from .library import address, library

_SHORT_SPAN = 9  # tokens, as of a draft. Taking each as a decode costs less than torch's calls.


@dataclass(frozen=True)
class Plan:
    spans: Ints  # [4, spans]: rows, counts, first keys and end keys
    decodes: int  # the one-token spans at the front
    table: Tensor
    positions: Tensor
    bounds: Tensor
    heads: Heads
    causal: bool
    _groups: dict[int, list[Group]] = field(default_factory=dict)
    _tiles: dict[int, Ints] = field(default_factory=dict)

    @cached_property
    def spans_address(self) -> int:
        return self.spans.ctypes.data

    @cached_property
    def short_prompts(self) -> bool:
        """torch's products take bfloat16 as it is, which pays over many keys, and only they can use AMX."""
        _, _, first_keys, end_keys = self.spans[:, self.decodes :]
        return bool((end_keys - first_keys < MANY_KEYS).all()) and not torch.cpu._is_amx_tile_supported()

    def groups(self, skipped: int) -> list[Group]:
        """The reference's plan for all but so many decodes."""
        if skipped not in self._groups:
            positions = self.positions[skipped:]
            packed = reference.pack_spans(
                Spans(*self.spans[:, skipped:]), self.heads, len(positions), self.causal
            )
            self._groups[skipped] = reference.plan_attention(
                torch.from_numpy(packed),
                self.table,
                positions,
                self.heads,
                self.causal,
                self.bounds[skipped:],
            )
        return self._groups[skipped]

    def tiles(self, tokens: int) -> Ints:
        """As prompt_attention.c takes them, of so many tokens each."""
        if tokens not in self._tiles:
            spans = zip(self.spans[1].cumsum().tolist(), *self.spans.tolist(), strict=True)
            tiles = [
                (first, min(tokens, end - first), row, first_key, end_key)
                for end, row, count, first_key, end_key in list(spans)[self.decodes :]
                for first in range(end - count, end, tokens)
            ]
            self._tiles[tokens] = np.array(tiles, np.int32)
        return self._tiles[tokens]


def plan_attention(
    packed: Tensor, table: Tensor, positions: Tensor, heads: Heads, causal: bool, bounds: Tensor | None = None
) -> Plan:
    words, bounds = packed.numpy(), positions if bounds is None else bounds
    spans = words[1 : 1 + 4 * words[0]].reshape(4, -1)
    if causal and 1 < spans[1].max() <= _SHORT_SPAN:
        spans = np.ascontiguousarray(spans.repeat(spans[1], axis=1))
        spans[1], spans[3] = 1, bounds.numpy()[: spans.shape[1]] + 1
    return Plan(spans, int(np.append(spans[1] > 1, True).argmax()), table, positions, bounds, heads, causal)


def attend(queries: Tensor, cache: Tensor, plan: Plan, scoring: Scoring) -> Tensor:
    native = library(cache.dtype)
    plain = scoring.slopes is None and scoring.distance_bias is None and scoring.sinks is None
    takes_prompts = plain and not scoring.softcap and (cache.dtype == torch.float32 or plan.short_prompts)
    if (
        native is None
        or not (plan.decodes or takes_prompts)
        or plan.heads.size * cache.itemsize % (4 * native.lanes)
    ):
        return reference.attend(queries, cache, plan.groups(0), scoring)
    (tokens, heads, size), kv_heads = queries.shape, cache.shape[2]
    out, bias = queries.new_empty(tokens, heads * size), scoring.distance_bias
    native.attend(
        address(queries), cache.data_ptr(), address(out), address(plan.table), plan.spans_address,
        address(plan.positions), address(scoring.slopes), address(bias), address(scoring.sinks),
        plan.decodes, plan.spans.shape[1], plan.table.stride(0), heads, kv_heads, size,
        cache.stride(0) // (kv_heads * size), scoring.window, 0 if bias is None else bias.shape[1] // 2,
        torch.get_num_threads(), scoring.scale, scoring.softcap,
    )  # fmt: skip
    if tokens > plan.decodes and takes_prompts:
        tiles = plan.tiles(2 * native.lanes)
        native.attend_prompts(
            *map(address, (queries, cache[0], cache[1], out, plan.table)), tiles.ctypes.data,
            address(plan.positions), address(plan.bounds), len(tiles), plan.table.stride(0), heads, kv_heads,
            size, plan.causal, scoring.window, torch.get_num_threads(), scoring.scale,
        )  # fmt: skip
    elif tokens > plan.decodes:
        out[plan.decodes :] = reference.attend(
            queries[plan.decodes :], cache, plan.groups(plan.decodes), scoring
        )
    return out


def attend_latents(queries: Tensor, cache: Tensor, plan: Plan, scale: float, rank: int) -> Tensor:
    return attend(queries, cache.expand(2, -1, -1, -1), plan, Scoring(scale)).view_as(queries)[..., :rank]
