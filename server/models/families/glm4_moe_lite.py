"""GLM-4.7-Flash: DeepSeek-V3, with a list of the layers that have experts."""

from typing import Any

from ..spec import DecoderSpec
from ..tensor_names import TensorNames
from . import deepseek_v3, glm4_moe

QUIRKS = glm4_moe.QUIRKS


def spec(config: Any) -> DecoderSpec:
    sparse = [kind == "sparse" for kind in config.mlp_layer_types]
    return deepseek_v3.outline(config, glm4_moe.feed_forwards(config, sparse))


def tensor_names(config: Any) -> TensorNames:
    return deepseek_v3.tensor_names(config)
