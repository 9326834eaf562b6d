"""BLOOM and BLOOMZ: ALiBi, and a norm on the embeddings."""

from typing import Any

from ...kernels.interface import Heads
from ..spec import Attention, DecoderSpec, Dense, Layer, require
from ..tensor_names import Stored, TensorNames, ungroup_heads

_TRAINED_LENGTH = 2048  # most of its configs state none


def spec(config: Any) -> DecoderSpec:
    require(config, apply_residual_connection_post_layernorm=False)
    attention = Attention(alibi=True, qkv_bias=True, out_bias=True)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=Heads(config.n_head, config.n_head, config.hidden_size // config.n_head),
        context_length=getattr(config, "seq_length", _TRAINED_LENGTH),
        norm_eps=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        layers=(Layer(attention, Dense(4 * config.hidden_size, "gelu_tanh", bias=True)),) * config.n_layer,
        centered_norms=True,
        embedding_norm=True,
    )


def tensor_names(config: Any) -> TensorNames:
    parts: dict[str, str | Stored] = {
        "embedding": "word_embeddings",
        "embedding_norm": "word_embeddings_layernorm",
        "attention_norm": "h.{}.input_layernorm",
        "qkv": Stored(("h.{}.self_attention.query_key_value",), convert=ungroup_heads(config.n_head)),
        "out": "h.{}.self_attention.dense",
        "feed_forward_norm": "h.{}.post_attention_layernorm",
        "up": "h.{}.mlp.dense_h_to_4h",
        "down": "h.{}.mlp.dense_4h_to_h",
        "final_norm": "ln_f",
        "head": "lm_head",
    }
    return TensorNames(parts, r"transformer\.")
