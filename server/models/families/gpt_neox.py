"""GPT-NeoX, Pythia and Dolly v2: partial rotary, and both blocks side by side."""

from typing import Any

from ...kernels.interface import Heads
from ..rope import Rotary
from ..spec import Attention, DecoderSpec, Dense, Layer, activation
from ..tensor_names import Stored, TensorNames, ungroup_heads


def spec(config: Any) -> DecoderSpec:
    count, bias = config.num_attention_heads, config.attention_bias
    heads = Heads(count, count, config.hidden_size // count)
    rotary = Rotary.from_parameters(config.rope_parameters, heads.size, config.max_position_embeddings)
    dense = Dense(config.intermediate_size, activation(config.hidden_act), bias=True)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=heads,
        context_length=rotary.context_length,
        norm_eps=config.layer_norm_eps,
        tied_head=config.tie_word_embeddings,
        layers=(Layer(Attention(rotary, qkv_bias=bias, out_bias=bias), dense),) * config.num_hidden_layers,
        centered_norms=True,
        parallel_blocks=config.use_parallel_residual,
    )


def tensor_names(config: Any) -> TensorNames:
    parts: dict[str, str | Stored] = {
        "embedding": "embed_in",
        "attention_norm": "layers.{}.input_layernorm",
        "qkv": Stored(
            ("layers.{}.attention.query_key_value",), convert=ungroup_heads(config.num_attention_heads)
        ),
        "out": "layers.{}.attention.dense",
        "feed_forward_norm": "layers.{}.post_attention_layernorm",
        "up": "layers.{}.mlp.dense_h_to_4h",
        "down": "layers.{}.mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": Stored(("embed_out",), otherwise=("lm_head.weight",)),
    }
    return TensorNames(parts, r"gpt_neox\.")
