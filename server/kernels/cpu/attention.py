"""Gives a step's decodes to attention.c, and its prompts to the reference."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..interface import Heads, Ints, Scoring, Spans
from ..reference.attention import Group
from .library import address, library


@dataclass(frozen=True)
class Plan:
    spans: Ints  # [4, spans]: rows, counts, first keys and end keys
    decodes: int  # the one-token spans at the front
    table: Tensor
    positions: Tensor
    heads: Heads
    causal: bool
    _groups: dict[int, list[Group]] = field(default_factory=dict)

    def groups(self, skipped: int) -> list[Group]:
        """The reference's plan for all but so many decodes."""
        if skipped not in self._groups:
            positions = self.positions[skipped:]
            packed = reference.pack_spans(Spans(*self.spans[:, skipped:]), self.heads, len(positions))
            self._groups[skipped] = reference.plan_attention(
                torch.from_numpy(packed), self.table, positions, self.heads, self.causal
            )
        return self._groups[skipped]


def plan_attention(packed: Tensor, table: Tensor, positions: Tensor, heads: Heads, causal: bool) -> Plan:
    words = packed.numpy()
    spans = words[1 : 1 + 4 * words[0]].reshape(4, -1)
    return Plan(spans, int(np.append(spans[1] > 1, True).argmax()), table, positions, heads, causal)


def attend(queries: Tensor, cache: Tensor, plan: Plan, scoring: Scoring) -> Tensor:
    native = library(cache.dtype)
    if native is None or not plan.decodes or plan.heads.size * cache.itemsize % (4 * native.lanes):
        return reference.attend(queries, cache, plan.groups(0), scoring)
    (tokens, heads, size), kv_heads = queries.shape, cache.shape[2]
    out, bias = queries.new_empty(tokens, heads * size), scoring.distance_bias
    native.attend(
        address(queries), address(cache[0]), address(out), address(plan.table), plan.spans.ctypes.data,
        address(plan.positions), address(scoring.slopes), address(bias), address(scoring.sinks),
        plan.decodes, plan.spans.shape[1], plan.table.stride(0), heads, kv_heads, size,
        cache.stride(0) // (kv_heads * size), scoring.window, 0 if bias is None else bias.shape[1] // 2,
        torch.get_num_threads(), scoring.scale, scoring.softcap,
    )  # fmt: skip
    if tokens > plan.decodes:
        out[plan.decodes :] = reference.attend(
            queries[plan.decodes :], cache, plan.groups(plan.decodes), scoring
        )
    return out


def attend_latents(queries: Tensor, cache: Tensor, plan: Plan, scale: float, rank: int) -> Tensor:
    return attend(queries, cache.expand(2, -1, -1, -1), plan, Scoring(scale)).view_as(queries)[..., :rank]
