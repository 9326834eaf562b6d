"""Gemma 2: Gemma with norms after each block, capped scores and logits, and a window in every other layer."""

from dataclasses import replace
from typing import Any

from ..spec import Attention, DecoderSpec, Dense, Layer, activation
from ..tensor_names import TensorNames
from . import gemma, llama

PARTS = llama.PARTS | {
    "attention_post_norm": "layers.{}.post_attention_layernorm",
    "feed_forward_norm": "layers.{}.pre_feedforward_layernorm",
    "feed_forward_post_norm": "layers.{}.post_feedforward_layernorm",
}


def spec(config: Any) -> DecoderSpec:
    attention = Attention(llama.rotary(config), softcap=config.attn_logit_softcapping or 0.0)
    return outline(config, [attention] * config.num_hidden_layers)


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(gemma.with_offset_norms(PARTS), llama.PREFIX)


def outline(config: Any, attentions: list[Attention]) -> DecoderSpec:
    dense = Dense(config.intermediate_size, activation(config.hidden_activation), gated=True)
    scale, bias = config.query_pre_attn_scalar**-0.5, config.attention_bias
    layers = [
        Layer(replace(attention, scale=scale, window=window, qkv_bias=bias, out_bias=bias), dense)
        for attention, window in zip(attentions, llama.windows(config), strict=True)
    ]
    return replace(
        gemma.outline(config, layers),
        post_norms=True,
        logit_softcap=config.final_logit_softcapping or 0.0,
        overflows_float16=True,
    )
