"""The kernels in Triton. They read every length from device memory, so that a CUDA graph can replay them."""

from .activation import sigmoid_gate
from .attention import attend, plan_attention
from .attention_work import pack_spans, packed_spans_limit
from .gated_delta import gated_delta, pack_states, packed_states_limit, plan_states
from .inputs import feed
from .latent_attention import attend_latents, store_latents
from .linear import linear, prepare
from .lora import add_lora, pack_adapters, packed_adapters_limit
from .moe import mix_experts
from .normalization import norm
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
