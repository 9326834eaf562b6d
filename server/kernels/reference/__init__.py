"""The kernels in plain torch: the oracle for the others, and what a CPU runs where it has no other."""

from .attention import attend, pack_spans, packed_spans_limit, plan_attention
from .gated_delta import gated_delta, pack_states, packed_states_limit, plan_states
from .gemm import prepare
from .layers import feed, linear, mix_experts, norm, route, sigmoid_gate
from .rope import rotate_and_store
from .sampling import sample

__all__ = [
    "attend",
    "feed",
    "gated_delta",
    "linear",
    "mix_experts",
    "norm",
    "pack_spans",
    "pack_states",
    "packed_spans_limit",
    "packed_states_limit",
    "plan_attention",
    "plan_states",
    "prepare",
    "rotate_and_store",
    "route",
    "sample",
    "sigmoid_gate",
]
