"""StarCoder 2: Llama's names, with LayerNorms, biases and no gate."""

from typing import Any

from ..spec import Attention, DecoderSpec, Dense, Layer, activation
from ..tensor_names import TensorNames
from . import llama


def spec(config: Any) -> DecoderSpec:
    rotary, bias = llama.rotary(config), config.use_bias
    attention = Attention(rotary, window=config.sliding_window or 0, qkv_bias=bias, out_bias=bias)
    dense = Dense(config.intermediate_size, activation(config.hidden_act), bias=bias)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=llama.heads(config),
        context_length=rotary.context_length,
        norm_eps=config.norm_epsilon,
        tied_head=config.tie_word_embeddings,
        layers=(Layer(attention, dense),) * config.num_hidden_layers,
        centered_norms=True,
    )


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(
        llama.PARTS | {"up": "layers.{}.mlp.c_fc", "down": "layers.{}.mlp.c_proj"}, llama.PREFIX
    )
