"""Mistral: Llama with a sliding window."""

from typing import Any

from ..layout import Layout
from ..spec import Attention, DecoderSpec, Layer
from . import llama


def spec(config: Any) -> DecoderSpec:
    rotary, dense = llama.rotary(config), llama.dense(config)
    return llama.outline(config, (Layer(Attention(rotary, window=w), dense) for w in llama.windows(config)))


def layout(config: Any) -> Layout:
    return llama.layout(config)
