"""The kernels in Triton. They read every length from device memory, so that a CUDA graph can replay them."""

from .attention import attend, plan_attention
from .attention_work import pack_spans, packed_spans_limit
from .inputs import feed
from .linear import linear, prepare
from .moe import mix_experts
from .normalization import norm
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
