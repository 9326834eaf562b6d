"""LLaMA 1, 2 and 3, Vicuna, OpenLLaMA and SmolLM2, and the outline that most later families keep."""

from collections.abc import Collection, Iterable
from typing import Any

from ...kernels.interface import Heads
from ..quirks import Quirks
from ..rope import Rotary
from ..spec import Attention, DecoderSpec, Dense, Layer, activation
from ..tensor_names import Stored, TensorNames

QKV = Stored(("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"))
PARTS: dict[str, str | Stored] = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "qkv": QKV,
    "out": "layers.{}.self_attn.o_proj",
    "feed_forward_norm": "layers.{}.post_attention_layernorm",
    "up": Stored(("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj")),
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}
PREFIX = r"model\."


def spec(config: Any) -> DecoderSpec:
    attention = Attention(rotary(config), qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    layer = Layer(attention, dense(config, bias=config.mlp_bias))
    return outline(config, [layer] * config.num_hidden_layers)


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(PARTS, PREFIX)


def heads(config: Any) -> Heads:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Heads(config.num_attention_heads, config.num_key_value_heads, size)


def rotary(config: Any) -> Rotary:
    length = config.max_position_embeddings
    if config.rope_parameters["rope_type"] == "linear":  # Vicuna's 16k models state their length here
        length = max(length, getattr(config, "max_sequence_length", None) or 0)
    return Rotary.from_parameters(config.rope_parameters, heads(config).size, length)


def windows(config: Any) -> list[int]:
    """Each layer's window. Without `layer_types`, a window applies to all."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    sizes = {"full_attention": 0, "sliding_attention": config.sliding_window or 0}
    return [sizes[kind] for kind in kinds]


def dense(config: Any, bias: bool = False) -> Dense:
    return Dense(config.intermediate_size, activation(config.hidden_act), gated=True, bias=bias)


def outline(config: Any, layers: Iterable[Layer]) -> DecoderSpec:
    """The spec of a model whose config has Llama's keys."""
    layers = tuple(layers)
    attentions = [layer.mixer for layer in layers if isinstance(layer.mixer, Attention)]
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=heads(config),
        context_length=max(attention.rotary.context_length for attention in attentions if attention.rotary),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        layers=layers,
    )


def _tokenizer_settings(settings: dict[str, Any], files: Collection[str]) -> dict[str, Any]:
    """transformers 5 would leave out the BOS that LLaMA's tokenizer has always added unless told not to."""
    kind = settings.get("tokenizer_class") or ""
    only_pieces = "tokenizer.model" in files and "tokenizer.json" not in files
    if kind == "LLaMATokenizer" or (only_pieces and not settings):
        # The first conversions name no special tokens, or empty ones.
        names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        return {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **names}
    if only_pieces and (not kind or "LlamaTokenizer" in kind):
        # Without the class, transformers 5.17 converts the pieces wrongly.
        add_bos = settings.get("add_bos_token", True)
        return {"tokenizer_class": kind or "LlamaTokenizer", "add_bos_token": add_bos}
    return {}


QUIRKS = Quirks(tokenizer_classes=("LLaMATokenizer",), tokenizer_settings=_tokenizer_settings)
