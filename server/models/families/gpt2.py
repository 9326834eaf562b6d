"""GPT-2: learned positions, LayerNorms, and matrices stored transposed."""

from typing import Any

from ...kernels.interface import Heads
from ..spec import Attention, DecoderSpec, Dense, Layer, activation, require
from ..tensor_names import Stored, TensorNames

MATRICES = {
    "qkv": "h.{}.attn.c_attn",
    "out": "h.{}.attn.c_proj",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
}
PARTS: dict[str, str | Stored] = {
    "embedding": "wte",
    "positions": "wpe",
    "attention_norm": "h.{}.ln_1",
    "feed_forward_norm": "h.{}.ln_2",
    **MATRICES,
    "final_norm": "ln_f",
    "head": "lm_head",
}
PREFIX = r"transformer\."


def spec(config: Any) -> DecoderSpec:
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    divisors = (
        range(1, config.n_layer + 1) if config.scale_attn_by_inverse_layer_idx else [1] * config.n_layer
    )
    attentions = [Attention(scale=scale / divisor, qkv_bias=True, out_bias=True) for divisor in divisors]
    return outline(config, attentions, config.n_inner, config.n_head)


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(
        PARTS | {part: Stored((name,), transposed=True) for part, name in MATRICES.items()}, PREFIX
    )


def outline(config: Any, attentions: list[Attention], width: int | None, kv_heads: int) -> DecoderSpec:
    require(config, add_cross_attention=False)
    dense = Dense(width or 4 * config.hidden_size, activation(config.activation_function), bias=True)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=Heads(config.num_attention_heads, kv_heads, config.hidden_size // config.num_attention_heads),
        context_length=config.max_position_embeddings,
        norm_eps=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        layers=tuple(Layer(attention, dense) for attention in attentions),
        centered_norms=True,
        learned_positions=True,
    )
