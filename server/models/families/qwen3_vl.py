"""Qwen3-VL: Qwen3 with an image encoder. Qwen3.5 sees in the same way."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..spec import Attention, DecoderSpec, Layer, PictureFeatures
from ..tensor_names import TensorNames
from ..vision import Tile, Vision
from . import llama, qwen3

_TOKEN = "<|image_pad|>"


def spec(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    attention = Attention(llama.rotary(config), head_norms=True, qkv_bias=bias, out_bias=bias)
    return llama.outline(config, [Layer(attention, llama.dense(config))] * config.num_hidden_layers)


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(llama.PARTS | qwen3.HEAD_NORMS, r"(model\.|language_model\.)+", r"(^|\.)visual\.")


def vision(config: Any, spec: DecoderSpec, sections: tuple[int, ...] = (24, 20, 20)) -> Vision:
    """The pairs of a head follow the three positions in turn, for as long as each one's section lasts."""
    text, merged = config.text_config, config.vision_config.spatial_merge_size
    sections = text.rope_parameters.get("mrope_section", sections)
    pairs = range(llama.rotary(text).size // 2)
    levels = len(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())
    layers = [
        replace(layer, after=(PictureFeatures(index + 1),)) if index < levels else layer
        for index, layer in enumerate(spec.layers)
    ]
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs)

    def cut(processor: Any, made: Mapping[str, Any]) -> tuple[str, list[Tile]]:
        _, rows, columns = (made["image_grid_thw"][0] // merged).tolist()
        inputs = {name: made[name] for name in ("pixel_values", "image_grid_thw")}
        return _TOKEN * (rows * columns), [Tile(inputs, rows * columns, columns)]

    def options(processor: Any, most: int) -> Mapping[str, Any]:
        """As published, one image could take 16,384 tokens, and its encoder minutes."""
        largest = min(processor.size["longest_edge"], most * (merged * processor.patch_size) ** 2)
        return {
            "size": {"shortest_edge": min(processor.size["shortest_edge"], largest), "longest_edge": largest}
        }

    return Vision(replace(spec, layers=tuple(layers), rope_axes=axes), _TOKEN, _TOKEN, cut, options=options)
