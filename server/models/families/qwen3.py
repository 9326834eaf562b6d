"""Qwen3: Llama with a norm on each query and key head."""

from dataclasses import replace
from typing import Any

from ..spec import Attention, DecoderSpec, Layer
from ..tensor_names import TensorNames
from . import llama

HEAD_NORMS = {"query_norm": "layers.{}.self_attn.q_norm", "key_norm": "layers.{}.self_attn.k_norm"}


def spec(config: Any) -> DecoderSpec:
    bias, dense = config.attention_bias, llama.dense(config)
    attention = Attention(llama.rotary(config), head_norms=True, qkv_bias=bias, out_bias=bias)
    return llama.outline(config, (Layer(replace(attention, window=w), dense) for w in llama.windows(config)))


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(llama.PARTS | HEAD_NORMS, llama.PREFIX)
