"""Phi-3, and the Phi-4 models of the same type: Mistral with its matrices already fused."""

from typing import Any

from ..layout import Layout
from ..spec import DecoderSpec
from . import llama, mistral


def spec(config: Any) -> DecoderSpec:
    return mistral.spec(config)


def layout(config: Any) -> Layout:
    fused = {"qkv": "layers.{}.self_attn.qkv_proj", "up": "layers.{}.mlp.gate_up_proj"}
    return Layout(llama.PARTS | fused, llama.PREFIX)
