"""BERT, and the embedding models and cross-encoders that are made from it."""

from typing import Any

from ...kernels.interface import Heads
from ..spec import Dense, EncoderSpec, activation, require
from ..tensor_names import Stored, TensorNames

_LAYER = "encoder.layer.{}"
PARTS: dict[str, str | Stored] = {
    "embedding": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "positions": "embeddings.position_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "qkv": Stored(tuple(f"{_LAYER}.attention.self.{name}" for name in ("query", "key", "value"))),
    "out": f"{_LAYER}.attention.output.dense",
    "attention_norm": f"{_LAYER}.attention.output.LayerNorm",
    "up": f"{_LAYER}.intermediate.dense",
    "down": f"{_LAYER}.output.dense",
    "feed_forward_norm": f"{_LAYER}.output.LayerNorm",
    "pooler": "pooler.dense",
    "classifier": "classifier",
}
UNUSED = (
    r"^(cls|lm_head)\.|(^|\.)pooler\.|\.(position|token_type)_ids$"  # the heads of pretraining, and buffers
)


def spec(config: Any, first_position: int = 0) -> EncoderSpec:
    require(config, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    heads = config.num_attention_heads
    return EncoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=Heads(heads, heads, config.hidden_size // heads),
        context_length=config.max_position_embeddings - first_position,
        norm_eps=config.layer_norm_eps,
        tied_head=False,
        layers=config.num_hidden_layers,
        feed_forward=Dense(config.intermediate_size, activation(config.hidden_act), bias=True),
        token_types=config.type_vocab_size,
        first_position=first_position,
    )


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(PARTS, r"bert\.", UNUSED, renamed={".gamma": ".weight", ".beta": ".bias"})
