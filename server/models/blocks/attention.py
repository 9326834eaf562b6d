"""Causal self-attention over a KV cache."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.interface import Heads, Kernels, Norm, Scoring
from ...kernels.quantized import FP8
from ..interface import Batch
from ..linear import Linear
from ..memory import KeysAndValues
from ..rope import RopeTables
from ..spec import Attention
from ..weights import Weights
from .pictures import rope_table


@dataclass(frozen=True, slots=True)
class AttentionBlock:
    kernels: Kernels
    layer: int  # whose cache it reads
    memory: KeysAndValues | None  # None if that is another's
    qkv: Linear
    rope: Tensor | None
    head_norms: tuple[Norm, ...] | None
    scoring: Scoring
    write: Linear
    cache_scales: Tensor | None

    @classmethod
    def load(
        cls, spec: Attention, heads: Heads, weights: Weights, layer: int, norm: Norm, tables: RopeTables
    ) -> "AttentionBlock":
        (query, kv, size), hidden = spec.heads or heads, len(norm.weight)
        source = layer if spec.cache_of is None else spec.cache_of
        rows = [(query, size), (kv, size), (kv, size), *[(query, size)] * spec.gated]
        part = "qkk" if spec.keys_as_values else "qkv"
        if source != layer:
            part, rows = "q", rows[:1]
        width = size * sum(count for count, _ in rows)
        qkv = weights.linear(part, layer, (width, hidden), rows, bias=spec.qkv_bias, norm=norm)
        sinks = weights.tensor("sinks", layer, (query,), [(query, 1)], torch.float32) if spec.sinks else None
        scoring = Scoring(
            scale=size**-0.5 if spec.scale is None else spec.scale,
            softcap=spec.softcap,
            slopes=weights.own_part(_alibi_slopes(query)) if spec.alibi else None,
            window=spec.window,
            sinks=sinks,
        )
        own_heads = Heads(weights.share(query), weights.share(kv), size)
        memory = KeysAndValues(
            own_heads, spec.window if spec.window < tables.context_length else 0, spec.whole_pictures
        )
        return (GatedAttentionBlock if spec.gated else cls)(
            weights.kernels,
            source,
            memory if source == layer else None,
            qkv,
            tables.of(spec.rotary) if spec.rotary else None,
            _head_norms(spec, weights, layer, size) if spec.head_norms else None,
            scoring,
            weights.linear("out", layer, (hidden, query * size), "columns", bias=spec.out_bias),
            weights.cache_scales("qkv", source),
        )

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        return self._attend(self.qkv(x), batch)

    def _attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        cache, slots, plan = batch.memory[self.layer]
        scales = self.cache_scales if cache.dtype == FP8 else None
        written = cache if self.memory else cache[:, :, :0]
        queries = self.kernels.rotate_and_store(
            qkv, written, batch.rope_positions, slots, rope_table(self.rope, batch), self.head_norms, scales
        )
        y = self.kernels.attend(queries, cache, plan, self.scoring)
        return y if scales is None else y.mul_(scales[1])


class GatedAttentionBlock(AttentionBlock):
    """Its projection ends with a gate for each value of the result."""

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.memory is not None
        query, kv, size = self.memory.heads
        qkv, gates = self.qkv(x).split([(query + 2 * kv) * size, query * size], dim=1)
        return self.kernels.sigmoid_gate(self._attend(qkv, batch), gates)


def _head_norms(spec: Attention, weights: Weights, layer: int, size: int) -> tuple[Norm, ...]:
    queries = weights.norm("query_norm", layer, width=size)
    if spec.cache_of is not None:
        return queries, queries  # it has no keys, but the kernels take a pair
    keys = weights.norm("key_norm", layer, width=size)
    if not spec.value_norm:
        return queries, keys
    return queries, keys, replace(keys, weight=weights.computed(lambda: torch.ones_like(keys.weight)))


def _alibi_slopes(heads: int) -> Tensor:
    """A geometric series over a power of two of heads; the other heads take the steps in between."""
    series = 1 << (heads.bit_length() - 1)
    steps = [i + 1.0 for i in range(series)] + [i + 0.5 for i in range(heads - series)]
    return torch.tensor([2 ** (-8 * step / series) for step in steps], dtype=torch.float32)
