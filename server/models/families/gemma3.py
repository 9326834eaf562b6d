"""Gemma 3's text model, alone or out of a multimodal checkpoint: Gemma 2 with head norms and two rotaries."""

from typing import Any

from ..rope import Rotary
from ..spec import Attention, DecoderSpec
from ..tensor_names import TensorNames
from . import gemma, gemma2, qwen3


def spec(config: Any) -> DecoderSpec:
    rotaries = [
        Rotary.from_parameters(config.rope_parameters[kind], config.head_dim, config.max_position_embeddings)
        for kind in config.layer_types
    ]
    return gemma2.outline(config, [Attention(rotary, head_norms=True) for rotary in rotaries])


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(
        gemma.with_offset_norms(gemma2.PARTS | qwen3.HEAD_NORMS),
        prefix=r"(model\.|language_model\.)+",
        unused=r"vision_tower\.|multi_modal_projector\.",
    )
