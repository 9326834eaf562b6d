"""Baichuan 1 and 2: Llama at 7B, and with ALiBi at 13B. Baichuan 2 normalizes the rows of its head.

Only the checkpoints' own code says which is which, so the published configs' other differences stand in.
"""

from typing import Any

import torch.nn.functional as F

from ...kernels.interface import Heads
from ..rope import Rotary
from ..spec import Attention, DecoderSpec, Layer
from ..tensor_names import Stored, TensorNames
from . import llama

_HIDDEN_SIZE_OF_13B = 5120
_VOCABULARY_OF_BAICHUAN_2 = 125_696  # Baichuan 1 has 64,000 tokens


def spec(config: Any) -> DecoderSpec:
    count = config.num_attention_heads
    heads = Heads(count, count, config.hidden_size // count)
    if config.hidden_size == _HIDDEN_SIZE_OF_13B or not hasattr(config, "max_position_embeddings"):
        length, attention = config.model_max_length, Attention(alibi=True)
    else:
        length = config.max_position_embeddings
        attention = Attention(Rotary(heads.size, 10_000.0, length))
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=heads,
        context_length=length,
        norm_eps=config.rms_norm_eps,
        tied_head=getattr(config, "tie_word_embeddings", False),
        layers=(Layer(attention, llama.dense(config)),) * config.num_hidden_layers,
    )


def tensor_names(config: Any) -> TensorNames:
    parts = llama.PARTS | {"qkv": "layers.{}.self_attn.W_pack"}
    if config.vocab_size >= _VOCABULARY_OF_BAICHUAN_2:
        parts["head"] = Stored(("lm_head",), convert=F.normalize)
    return TensorNames(parts, llama.PREFIX)
