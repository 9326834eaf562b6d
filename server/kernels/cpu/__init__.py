"""The CPU path: C for what every layer does at every step, and the reference kernels for the rest.

A small model's step is a few hundred tiny operations, and through torch their overhead is a third of it.
"""

from ..reference import (
    add_lora,
    feed,
    pack_adapters,
    pack_spans,
    pack_states,
    packed_adapters_limit,
    packed_spans_limit,
    packed_states_limit,
    plan_states,
    route,
    route_by_sigmoid,
    sample,
    sigmoid_gate,
    store_latents,
)
from .attention import attend, attend_latents, plan_attention
from .gated_delta import gated_delta
from .gemm import linear, mix_experts, prepare
from .layers import norm, rotate_and_store

__all__ = [
    "add_lora",
    "attend",
    "attend_latents",
    "feed",
    "gated_delta",
    "linear",
    "mix_experts",
    "norm",
    "pack_adapters",
    "pack_spans",
    "pack_states",
    "packed_adapters_limit",
    "packed_spans_limit",
    "packed_states_limit",
    "plan_attention",
    "plan_states",
    "prepare",
    "rotate_and_store",
    "route",
    "route_by_sigmoid",
    "sample",
    "sigmoid_gate",
    "store_latents",
]
