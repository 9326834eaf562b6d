"""T5, T5 1.1 and Flan-T5."""

from typing import Any

from tokenizers import pre_tokenizers

from ...kernels.interface import Heads
from ..config import parse_config
from ..quirks import Quirks
from ..spec import Dense, EncoderDecoderSpec, activation
from ..tensor_names import Stored, TensorNames

# Relative positions set no limit. Flan-T5 was tuned on prompts of up to 2,048 tokens and answers of 512.
_CONTEXT_LENGTH = 2048 + 512


def spec(config: Any) -> EncoderDecoderSpec:
    start_token = getattr(config, "decoder_start_token_id", None)
    return EncoderDecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        heads=Heads(config.num_heads, config.num_heads, config.d_kv),
        context_length=_CONTEXT_LENGTH,
        norm_eps=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        overflows_float16=True,
        encoder_layers=config.num_layers,
        decoder_layers=config.num_decoder_layers,
        feed_forward=Dense(config.d_ff, activation(config.dense_act_fn), gated=config.is_gated_act),
        distance_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        start_token=config.pad_token_id if start_token is None else start_token,
    )


def tensor_names(config: Any) -> TensorNames:
    cross = "decoder.block.{}.layer.1"
    parts: dict[str, str | Stored] = {
        "embedding": Stored(("shared",), otherwise=("decoder.embed_tokens.weight",)),
        **_stack("encoder", feed_forward=1, gated=config.is_gated_act),
        **_stack("decoder", feed_forward=2, gated=config.is_gated_act),
        "cross.norm": f"{cross}.layer_norm",
        "cross.query": f"{cross}.EncDecAttention.q",
        "cross.kv": Stored((f"{cross}.EncDecAttention.k", f"{cross}.EncDecAttention.v")),
        "cross.out": f"{cross}.EncDecAttention.o",
        "head": "lm_head",
    }
    if config.scale_decoder_outputs:
        parts["decoder.final_norm"] = Stored(
            ("decoder.final_layer_norm",), convert=lambda weight: weight.float() * config.d_model**-0.5
        )
    # Copies of the shared embedding, and a bias that the first checkpoints hold but never apply.
    return TensorNames(parts, prefix="", unused=r"\.embed_tokens\.|EncDecAttention\.relative_attention_bias")


def _stack(stack: str, feed_forward: int, gated: bool) -> dict[str, str | Stored]:
    attention, dense = f"{stack}.block.{{}}.layer.0", f"{stack}.block.{{}}.layer.{feed_forward}"
    inputs = ("wi_0", "wi_1") if gated else ("wi",)
    return {
        f"{stack}.distance_bias": f"{attention}.SelfAttention.relative_attention_bias",
        f"{stack}.attention_norm": f"{attention}.layer_norm",
        f"{stack}.qkv": Stored(tuple(f"{attention}.SelfAttention.{letter}" for letter in "qkv")),
        f"{stack}.out": f"{attention}.SelfAttention.o",
        f"{stack}.feed_forward_norm": f"{dense}.layer_norm",
        f"{stack}.up": Stored(tuple(f"{dense}.DenseReluDense.{name}" for name in inputs)),
        f"{stack}.down": f"{dense}.DenseReluDense.wo",
        f"{stack}.final_norm": f"{stack}.final_layer_norm",
    }


def _parse_config(settings: dict[str, Any]) -> Any:
    config = parse_config(settings)
    # transformers' class says that the head is always tied, which would hide a missing one.
    config.tie_word_embeddings = settings.get("tie_word_embeddings", True)
    return config


def _repair_tokenizer(backend: Any) -> None:
    """T5's SentencePiece drops a space that starts no word, and Flan-T5's tokenizer.json would keep it."""
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        steps = [pre_tokenizers.WhitespaceSplit(), backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)


QUIRKS = Quirks(_parse_config, repair_tokenizer=_repair_tokenizer)
