"""GLM-4: Llama with half of each head turned, in neighbouring pairs. Type glm4 adds post-norms."""

from dataclasses import replace
from typing import Any

from ..quirks import Quirks
from ..spec import Attention, DecoderSpec, Layer
from ..tensor_names import Stored, TensorNames, separate_pairs
from . import chatglm, llama

QUIRKS = Quirks(turn_ends=chatglm.QUIRKS.turn_ends)


def spec(config: Any) -> DecoderSpec:
    layer = Layer(Attention(llama.rotary(config), qkv_bias=config.attention_bias), llama.dense(config))
    outline = llama.outline(config, [layer] * config.num_hidden_layers)
    return replace(outline, post_norms=config.model_type == "glm4")


def tensor_names(config: Any) -> TensorNames:
    parts: dict[str, str | Stored] = {
        "qkv": replace(llama.QKV, convert=separate_pairs(llama.heads(config), llama.rotary(config).size)),
        "up": "layers.{}.mlp.gate_up_proj",
        "attention_post_norm": "layers.{}.post_self_attn_layernorm",
        "feed_forward_post_norm": "layers.{}.post_mlp_layernorm",
    }
    return TensorNames(llama.PARTS | parts, llama.PREFIX)
