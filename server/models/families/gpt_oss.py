"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and clamped gates."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ...kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT
from ..spec import Attention, DecoderSpec, Layer, Mixture, require
from ..tensor_names import Stored, TensorNames
from . import llama

_EXPERTS = "layers.{}.mlp.experts"


def spec(config: Any) -> DecoderSpec:
    require(config, hidden_act="silu", swiglu_alpha=SWIGLU_ALPHA, swiglu_limit=SWIGLU_LIMIT)
    bias, top_k = config.attention_bias, config.num_experts_per_tok
    attention = Attention(llama.rotary(config), sinks=True, qkv_bias=bias, out_bias=bias)
    mixture = Mixture(
        config.intermediate_size,
        "clamped_swiglu",
        config.num_local_experts,
        top_k,
        renormalize=True,
        bias=True,
    )
    layers = (Layer(replace(attention, window=window), mixture) for window in llama.windows(config))
    return replace(llama.outline(config, layers), overflows_float16=True)


def tensor_names(config: Any) -> TensorNames:
    def gates_first(rows: Tensor) -> Tensor:
        """An expert's gate and up rows are stored in turns."""
        pairs = rows.reshape(config.num_local_experts, config.intermediate_size, 2, -1)
        return pairs.transpose(1, 2).reshape(rows.shape)

    parts: dict[str, str | Stored] = {
        "sinks": Stored.bare("layers.{}.self_attn.sinks"),
        "router": "layers.{}.mlp.router",
        "experts_up": replace(Stored.bare(f"{_EXPERTS}.gate_up_proj"), transposed=True, convert=gates_first),
        "experts_up_bias": replace(Stored.bare(f"{_EXPERTS}.gate_up_proj_bias"), convert=gates_first),
        "experts_down": replace(Stored.bare(f"{_EXPERTS}.down_proj"), transposed=True),
        "experts_down_bias": Stored.bare(f"{_EXPERTS}.down_proj_bias"),
    }
    return TensorNames(llama.PARTS | parts, llama.PREFIX)
