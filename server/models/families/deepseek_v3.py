"""DeepSeek-V3 and R1: latent attention, with dense first layers and then experts."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...kernels.interface import Heads
from ..rope import Rotary
from ..spec import DecoderSpec, Dense, LatentAttention, Layer, Mixture, require
from ..tensor_names import Stored, TensorNames
from . import glm4_moe

_ATTENTION = "layers.{}.self_attn"


def spec(config: Any) -> DecoderSpec:
    return outline(config, glm4_moe.feed_forwards(config))


def tensor_names(config: Any) -> TensorNames:
    heads, plain, turned = config.num_attention_heads, config.qk_nope_head_dim, config.qk_rope_head_dim

    def separating_pairs(query_heads: int, key: bool) -> Callable[[Tensor], Tensor] | None:
        """For rows that begin with query heads, and may end with the key. Their pairs are neighbours."""

        def convert(rows: Tensor) -> Tensor:
            queries = rows[: query_heads * (plain + turned)].unflatten(0, (query_heads, plain + turned))
            for pairs in (queries[:, plain:], rows[None, -turned:])[: 1 + key]:
                pairs.copy_(torch.cat((pairs[:, 0::2], pairs[:, 1::2]), dim=1))
            return rows

        return convert if config.rope_interleave else None

    queries, query_heads = ("q_a_proj", 0) if config.q_lora_rank else ("q_proj", heads)
    inputs = (f"{_ATTENTION}.{queries}", f"{_ATTENTION}.kv_a_proj_with_mqa")
    parts: dict[str, str | Stored] = {
        "latent_in": Stored(inputs, convert=separating_pairs(query_heads, key=True)),
        "latent_norm": f"{_ATTENTION}.kv_a_layernorm",
        "latent_up": f"{_ATTENTION}.kv_b_proj",
        "query_norm": f"{_ATTENTION}.q_a_layernorm",
        "query_up": Stored((f"{_ATTENTION}.q_b_proj",), convert=separating_pairs(heads, key=False)),
    }
    return glm4_moe.with_experts(config, parts)


def outline(config: Any, feed_forwards: Iterable[Dense | Mixture]) -> DecoderSpec:
    require(config, attention_bias=False, num_key_value_heads=config.num_attention_heads)
    rotary = Rotary.from_parameters(
        config.rope_parameters, config.qk_rope_head_dim, config.max_position_embeddings
    )
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rotary.kind != "default" and rotary.factor > 1:  # YaRN's temperature, for the columns that do not turn
        scale *= (1 + 0.1 * rotary.settings.get("mscale_all_dim", 0) * math.log(rotary.factor)) ** 2
    attention = LatentAttention(
        rotary,
        scale,
        config.kv_lora_rank,
        config.q_lora_rank or 0,
        config.qk_nope_head_dim,
        config.v_head_dim,
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=Heads(config.num_attention_heads, 1, attention.rank + rotary.size),
        context_length=rotary.context_length,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        layers=tuple(Layer(attention, block) for block in feed_forwards),
    )
