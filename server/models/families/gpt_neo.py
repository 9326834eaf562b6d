"""GPT-Neo: GPT-2 with unscaled scores, and a window in its local layers."""

from typing import Any

from ..spec import Attention, DecoderSpec
from ..tensor_names import Stored, TensorNames
from . import gpt2


def spec(config: Any) -> DecoderSpec:
    windows = {"global": 0, "local": config.window_size}
    attentions = [
        Attention(scale=1.0, window=windows[kind], out_bias=True) for kind in config.attention_layers
    ]
    return gpt2.outline(config, attentions, config.intermediate_size, config.num_heads)


def tensor_names(config: Any) -> TensorNames:
    parts: dict[str, str | Stored] = {
        "qkv": Stored(tuple(f"h.{{}}.attn.attention.{letter}_proj" for letter in "qkv")),
        "out": "h.{}.attn.attention.out_proj",
    }
    return TensorNames(gpt2.PARTS | parts, gpt2.PREFIX)
