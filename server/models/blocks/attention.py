"""Causal self-attention over a KV cache."""

from dataclasses import dataclass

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


@dataclass(frozen=True, slots=True)
class AttentionBlock:
    kernels: Kernels
    layer: int
    memory: KeysAndValues
    qkv: Linear
    rope: Tensor | None
    head_norms: tuple[Norm, Norm] | None
    scoring: Scoring
    write: Linear
    cache_scales: Tensor | None

    @classmethod
    def load(
        cls, spec: Attention, heads: Heads, weights: Weights, layer: int, norm: Norm, tables: RopeTables
    ) -> "AttentionBlock":
        (query, kv, size), hidden = heads, len(norm.weight)
        rows = [(query, size), (kv, size), (kv, size), *[(query, size)] * spec.gated]
        width = size * sum(count for count, _ in rows)
        qkv = weights.linear("qkv", layer, (width, hidden), rows, bias=spec.qkv_bias, norm=norm)
        head_norms = None
        if spec.head_norms:
            head_norms = (
                weights.norm("query_norm", layer, width=size),
                weights.norm("key_norm", layer, width=size),
            )
        scoring = Scoring(
            scale=size**-0.5 if spec.scale is None else spec.scale,
            softcap=spec.softcap,
            slopes=weights.own_part(_alibi_slopes(query)) if spec.alibi else None,
            window=spec.window,
        )
        own_heads = Heads(weights.share(query), weights.share(kv), size)
        return (GatedAttentionBlock if spec.gated else cls)(
            weights.kernels,
            layer,
            KeysAndValues(own_heads, spec.window if spec.window < tables.context_length else 0),
            qkv,
            tables.of(spec.rotary) if spec.rotary else None,
            head_norms,
            scoring,
            weights.linear("out", layer, (hidden, query * size), "columns", bias=spec.out_bias),
            weights.cache_scales("qkv", layer),
        )

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        return self._attend(self.qkv(x), batch)

    def _attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        cache, slots, plan = batch.memory[self.layer]
        scales = self.cache_scales if cache.dtype == FP8 else None
        queries = self.kernels.rotate_and_store(
            qkv, cache, batch.rope_positions, slots, self.rope, self.head_norms, scales
        )
        y = self.kernels.attend(queries, cache, plan, self.scoring)
        return y if scales is None else y.mul_(scales[1])


class GatedAttentionBlock(AttentionBlock):
    """Its projection ends with a gate for each value of the result."""

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        query, kv, size = self.memory.heads
        qkv, gates = self.qkv(x).split([(query + 2 * kv) * size, query * size], dim=1)
        return self.kernels.sigmoid_gate(self._attend(qkv, batch), gates)


def _alibi_slopes(heads: int) -> Tensor:
    """A geometric series over a power of two of heads; the other heads take the steps in between."""
    series = 1 << (heads.bit_length() - 1)
    steps = [i + 1.0 for i in range(series)] + [i + 0.5 for i in range(heads - series)]
    return torch.tensor([2 ** (-8 * step / series) for step in steps], dtype=torch.float32)
