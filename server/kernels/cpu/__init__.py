"""The CPU path: C for what every layer does at every step, and the reference kernels for the rest.

A small model's step is a few hundred tiny operations, and through torch their overhead is a third of it.
"""

from ..reference import feed, mix_experts, pack_spans, packed_spans_limit, sample
from .attention import attend, plan_attention
from .gemm import linear, prepare
from .layers import norm, rotate_and_store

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
