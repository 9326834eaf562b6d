"""Qwen 1: Qwen2's mathematics under GPT-2's names."""

from typing import Any

from ...kernels.interface import Heads
from ..quirks import Quirks
from ..rope import Rotary
from ..spec import Attention, DecoderSpec, Dense, Layer, require
from ..tensor_names import Stored, TensorNames
from . import gpt2

QUIRKS = Quirks(
    tokenizer_classes=("QWenTokenizer",),
    turn_ends=("<|im_end|>", "<|im_start|>", "<|endoftext|>"),  # only its own chat code names the first two
    special_tokens=lambda tokenizer: getattr(tokenizer, "special_tokens", ()),
    plain_text_arguments={"allowed_special": frozenset()},
)


def spec(config: Any) -> DecoderSpec:
    require(config, no_bias=True, scale_attn_weights=True)
    heads = Heads(config.num_attention_heads, config.num_attention_heads, config.kv_channels)
    # Past seq_length the model rescales its frequencies and queries as it goes, so the context ends there.
    rotary = Rotary(int(heads.size * config.rotary_pct), config.rotary_emb_base, config.seq_length)
    dense = Dense(config.intermediate_size // 2, "silu", gated=True)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=heads,
        context_length=config.seq_length,
        norm_eps=config.layer_norm_epsilon,
        tied_head=getattr(config, "tie_word_embeddings", False),
        layers=(Layer(Attention(rotary, qkv_bias=True), dense),) * config.num_hidden_layers,
    )


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(gpt2.PARTS | {"up": Stored(("h.{}.mlp.w2", "h.{}.mlp.w1"))}, gpt2.PREFIX)
