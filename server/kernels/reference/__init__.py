"""The kernels in plain torch: the oracle for the others, and what a CPU runs where it has no other."""

from .attention import attend, pack_spans, packed_spans_limit, plan_attention
from .gemm import prepare
from .layers import feed, linear, mix_experts, norm
from .rope import rotate_and_store
from .sampling import sample

__all__ = [
    "attend",
    "feed",
    "linear",
    "mix_experts",
    "norm",
    "pack_spans",
    "packed_spans_limit",
    "plan_attention",
    "prepare",
    "rotate_and_store",
    "sample",
]
