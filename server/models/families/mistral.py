"""Mistral: Llama with a sliding window."""

from typing import Any

from ..spec import Attention, DecoderSpec, Layer
from ..tensor_names import TensorNames
from . import llama


def spec(config: Any) -> DecoderSpec:
    rotary, dense = llama.rotary(config), llama.dense(config)
    return llama.outline(config, (Layer(Attention(rotary, window=w), dense) for w in llama.windows(config)))


def tensor_names(config: Any) -> TensorNames:
    return llama.tensor_names(config)
