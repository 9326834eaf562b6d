"""Phi-3, and the Phi-4 models of the same type: Mistral with its matrices already fused."""

from typing import Any

from ..spec import DecoderSpec
from ..tensor_names import TensorNames
from . import llama, mistral


def spec(config: Any) -> DecoderSpec:
    return mistral.spec(config)


def tensor_names(config: Any) -> TensorNames:
    fused = {"qkv": "layers.{}.self_attn.qkv_proj", "up": "layers.{}.mlp.gate_up_proj"}
    return TensorNames(llama.PARTS | fused, llama.PREFIX)
