"""StarCoder 1 and SantaCoder: GPT-2, usually with one key and value head."""

from typing import Any

from ..spec import Attention, DecoderSpec
from ..tensor_names import Stored, TensorNames, ungroup_heads
from . import gpt2


def spec(config: Any) -> DecoderSpec:
    attention = Attention(scale=None if config.scale_attn_weights else 1.0, qkv_bias=True, out_bias=True)
    kv_heads = 1 if config.multi_query else config.n_head
    return gpt2.outline(config, [attention] * config.n_layer, config.n_inner, kv_heads)


def tensor_names(config: Any) -> TensorNames:
    convert = None if config.multi_query else ungroup_heads(config.n_head)
    return TensorNames(gpt2.PARTS | {"qkv": Stored((gpt2.MATRICES["qkv"],), convert=convert)}, gpt2.PREFIX)
