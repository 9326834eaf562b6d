"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from dataclasses import replace
from typing import Any

from ..spec import Attention, DecoderSpec, Layer
from ..tensor_names import TensorNames
from . import llama


def spec(config: Any) -> DecoderSpec:
    attention, dense = Attention(llama.rotary(config), qkv_bias=True), llama.dense(config)
    return llama.outline(config, (Layer(replace(attention, window=w), dense) for w in llama.windows(config)))


def tensor_names(config: Any) -> TensorNames:
    return llama.tensor_names(config)
