"""Gemma 3's text model, alone or out of a multimodal checkpoint: Gemma 2 with head norms and two rotaries."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..rope import Rotary
from ..spec import Attention, DecoderSpec
from ..tensor_names import TensorNames
from ..vision import Tile, Vision
from . import gemma, gemma2, qwen3

_START, _TOKEN = "<start_of_image>", "<image_soft_token>"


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


def vision(config: Any, spec: DecoderSpec) -> Vision:
    tokens = config.mm_tokens_per_image
    text = f"\n\n{_START}{_TOKEN * tokens}<end_of_image>\n\n"
    return Vision(
        with_whole_pictures(spec, lambda attention: True),
        _START,
        _TOKEN,
        lambda processor, made: (text, [Tile({"pixel_values": made["pixel_values"]}, tokens)]),
        options=lambda processor, most: {"do_pan_and_scan": False},
    )


def with_whole_pictures(spec: DecoderSpec, sees: Callable[[Attention], bool]) -> DecoderSpec:
    layers = [
        replace(layer, mixer=replace(layer.mixer, whole_pictures=sees(layer.mixer)))
        for layer in spec.layers
        if isinstance(layer.mixer, Attention)
    ]
    return replace(spec, layers=tuple(layers))
