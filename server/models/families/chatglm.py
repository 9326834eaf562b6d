"""ChatGLM 2 and 3, and GLM-4 as first published: GLM's mathematics under other names."""

from typing import Any

from ...errors import StartupError
from ...kernels.interface import Heads
from ..config import parse_config
from ..quirks import Quirks
from ..rope import Rotary
from ..spec import Attention, DecoderSpec, Dense, Layer, require
from ..tensor_names import Stored, TensorNames, separate_pairs


def spec(config: Any) -> DecoderSpec:
    require(
        config,
        rmsnorm=True,
        post_layer_norm=True,
        apply_residual_connection_post_layernorm=False,
        pre_seq_len=0,
    )
    bias = config.add_bias_linear
    attention = Attention(_rotary(config), qkv_bias=bias or config.add_qkv_bias, out_bias=bias)
    dense = Dense(config.ffn_hidden_size, "silu", gated=True, bias=bias)
    return DecoderSpec(
        vocab_size=config.padded_vocab_size,
        hidden_size=config.hidden_size,
        heads=_heads(config),
        context_length=config.seq_length,
        norm_eps=config.layernorm_epsilon,
        tied_head=False,
        layers=(Layer(attention, dense),) * config.num_layers,
    )


def tensor_names(config: Any) -> TensorNames:
    convert = separate_pairs(_heads(config), _rotary(config).size)
    parts: dict[str, str | Stored] = {
        "embedding": "embedding.word_embeddings",
        "attention_norm": "encoder.layers.{}.input_layernorm",
        "qkv": Stored(("encoder.layers.{}.self_attention.query_key_value",), convert=convert),
        "out": "encoder.layers.{}.self_attention.dense",
        "feed_forward_norm": "encoder.layers.{}.post_attention_layernorm",
        "up": "encoder.layers.{}.mlp.dense_h_to_4h",
        "down": "encoder.layers.{}.mlp.dense_4h_to_h",
        "final_norm": "encoder.final_layernorm",
        "head": "output_layer",
    }
    return TensorNames(parts, r"transformer\.")


def _heads(config: Any) -> Heads:
    require(config, multi_query_attention=True)
    return Heads(config.num_attention_heads, config.multi_query_group_num, config.kv_channels)


def _rotary(config: Any) -> Rotary:
    """ChatGLM2-32K divides positions by its rope_ratio, 16. Later models multiply theta by theirs."""
    ratio, size = getattr(config, "rope_ratio", 1), config.kv_channels // 2
    if ratio == 16:
        return Rotary(size, 10_000.0, config.seq_length, "linear", {"factor": ratio})
    if ratio != 1 and ratio < 50:
        raise StartupError(
            f"A rope_ratio of {ratio} means one thing to ChatGLM 2 and another to ChatGLM 3, and config.json "
            "does not say which this is. Supported: 1, 16 (ChatGLM 2), and 50 or more (later models)."
        )
    return Rotary(size, 10_000.0 * ratio, config.seq_length)


def _parse_config(settings: dict[str, Any]) -> Any:
    if "padded_vocab_size" not in settings:
        raise StartupError("This is a first-generation ChatGLM, which is not supported: use ChatGLM 2 or 3.")
    return parse_config(settings)


# A turn ends where the next speaker's would start. ChatGLM 3 says so only in its own chat code.
QUIRKS = Quirks(_parse_config, turn_ends=("<|user|>", "<|observation|>"))
