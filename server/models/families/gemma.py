"""Gemma 1: Llama with scaled embeddings, and norm weights stored less one."""

from dataclasses import replace
from typing import Any

from ..spec import Attention, DecoderSpec, Dense, Layer, activation, require
from ..tensor_names import Stored, TensorNames
from . import llama


def spec(config: Any) -> DecoderSpec:
    # The first releases say "gelu" and mean its tanh form.
    gelu = "gelu_tanh" if config.hidden_act == "gelu" else config.hidden_act
    attention = Attention(
        llama.rotary(config), qkv_bias=config.attention_bias, out_bias=config.attention_bias
    )
    layer = Layer(attention, Dense(config.intermediate_size, activation(gelu), gated=True))
    return outline(config, [layer] * config.num_hidden_layers)


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(with_offset_norms(llama.PARTS), llama.PREFIX)


def outline(config: Any, layers: list[Layer]) -> DecoderSpec:
    require(config, use_bidirectional_attention=False)
    return replace(llama.outline(config, layers), embedding_scale=config.hidden_size**0.5)


def with_offset_norms(parts: dict[str, str | Stored]) -> dict[str, str | Stored]:
    return {
        part: Stored((name,), offset=1.0) if isinstance(name, str) and part.endswith("_norm") else name
        for part, name in parts.items()
    }
