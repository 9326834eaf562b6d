"""SmolVLM and Idefics3: Llama, which sees an image as a grid of tiles and then as a whole."""

from collections.abc import Mapping
from typing import Any

from ..spec import DecoderSpec, require
from ..tensor_names import TensorNames
from ..vision import Tile, Vision
from . import llama

_TOKEN, _EDGE = "<image>", "<fake_token_around_image>"


def spec(config: Any) -> DecoderSpec:
    require(config, model_type="llama")
    return llama.spec(config)


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(llama.PARTS, r"model\.text_model\.", r"^model\.(vision_model|connector)\.")


def vision(config: Any, spec: DecoderSpec) -> Vision:
    tokens = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2

    def cut(processor: Any, made: Mapping[str, Any]) -> tuple[str, list[Tile]]:
        rows, columns = (range(1, int(made[name][0][0]) + 1) for name in ("rows", "cols"))
        lines = ["".join(f"{_EDGE}<row_{row}_col_{at}>{_TOKEN * tokens}" for at in columns) for row in rows]
        text = "\n".join(lines) + "\n\n" * bool(lines) + f"{_EDGE}<global-img>{_TOKEN * tokens}{_EDGE}"
        return text, [Tile({"pixel_values": tile}, tokens) for tile in made["pixel_values"].split(1, dim=1)]

    return Vision(spec, _TOKEN, _TOKEN, cut, options=lambda processor, most: {"return_row_col_info": True})
