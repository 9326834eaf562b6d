"""Phi-3, and the Phi-4 models of the same type: Mistral with its matrices already fused."""

from typing import Any

from ..config import parse_config
from ..quirks import Quirks
from ..spec import DecoderSpec
from ..tensor_names import TensorNames
from . import llama, mistral


def spec(config: Any) -> DecoderSpec:
    return mistral.spec(config)


def tensor_names(config: Any) -> TensorNames:
    fused = {"qkv": "layers.{}.self_attn.qkv_proj", "up": "layers.{}.mlp.gate_up_proj"}
    return TensorNames(llama.PARTS | fused, llama.PREFIX)


def _parse_config(settings: dict[str, Any]) -> Any:
    """The first releases call LongRoPE "su", on which transformers 5.17 fails."""
    if (scaling := settings.get("rope_scaling")) and scaling.get("type") == "su":
        settings = settings | {"rope_scaling": scaling | {"type": "longrope"}}
    return parse_config(settings)


QUIRKS = Quirks(_parse_config)
