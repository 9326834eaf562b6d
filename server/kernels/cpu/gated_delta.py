"""Calls gated_delta.c."""

import torch
from torch import Tensor

from .. import reference
from ..interface import DeltaRule
from .library import address, library


def gated_delta(x: Tensor, recurrence: Tensor, history: Tensor, plan: Tensor, rule: DeltaRule) -> Tensor:
    if (native := library(x.dtype)) is None:
        return reference.gated_delta(x, recurrence, history, plan, rule)
    _, heads, key_size, value_size = recurrence.shape
    out = x.new_empty(len(x), heads * value_size)
    native.gated_delta(
        *map(address, (x, recurrence, history, out, plan)),
        *map(address, (rule.taps, rule.rates, rule.step_bias, rule.norm.weight)),
        len(plan), rule.key_heads, heads, key_size, value_size, len(rule.taps), torch.get_num_threads(),
        rule.norm.eps,
    )  # fmt: skip
    return out
