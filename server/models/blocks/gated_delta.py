"""Gated DeltaNet: linear attention, which keeps a state of fixed size in place of keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.interface import DeltaRule, Kernels, Norm
from ..interface import Batch
from ..linear import Linear
from ..memory import State
from ..spec import GatedDelta
from ..weights import Weights


@dataclass(frozen=True, slots=True)
class GatedDeltaBlock:
    kernels: Kernels
    layer: int
    memory: State
    project: Linear
    rule: DeltaRule
    write: Linear

    @classmethod
    def load(cls, spec: GatedDelta, weights: Weights, layer: int, norm: Norm) -> "GatedDeltaBlock":
        hidden, heads = len(norm.weight), weights.share(spec.value_heads)
        keys, values, gates = (
            (spec.key_heads, spec.key_size),
            (spec.value_heads, spec.value_size),
            (spec.value_heads, 1),
        )
        convolved, projected = [keys, keys, values], [keys, keys, values, values, gates, gates]
        channels, width = (sum(units * size for units, size in rows) for rows in (convolved, projected))

        taps = weights.tensor("delta_convolution", layer, (channels, spec.taps), convolved)
        log_rates, step_bias = (
            weights.tensor(part, layer, (spec.value_heads,), [gates], torch.float32)
            for part in ("delta_log_rates", "delta_step_bias")
        )
        rule = DeltaRule(
            key_heads=weights.share(spec.key_heads),
            taps=weights.computed(taps.T.contiguous),
            rates=weights.computed(log_rates.exp),
            step_bias=step_bias,
            norm=weights.norm("delta_gain", layer, width=spec.value_size),
        )
        memory = State(
            recurrence=(heads, spec.key_size, spec.value_size),
            convolution=(heads, spec.taps - 1, 2 * spec.key_size + spec.value_size),
        )
        project = weights.linear("delta_in", layer, (width, hidden), projected, norm=norm)
        write = weights.linear("delta_out", layer, (hidden, spec.value_heads * spec.value_size), "columns")
        return cls(weights.kernels, layer, memory, project, rule, write)

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        recurrence, history, plan = batch.memory[self.layer]
        return self.kernels.gated_delta(self.project(x), recurrence, history, plan, self.rule)
