"""The kernels in plain torch: the oracle for the others, and what a CPU runs where it has no other."""

from .attention import attend, pack_spans, packed_spans_limit, plan_attention
from .gated_delta import gated_delta, pack_states, packed_states_limit, plan_states
from .gemm import prepare
from .latent_attention import attend_latents, store_latents
from .layers import feed, linear, mix_experts, norm, sigmoid_gate
from .lora import add_lora, pack_adapters, packed_adapters_limit
from .rope import rotate_and_store
from .routing import route, route_by_sigmoid
from .sampling import sample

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
