"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's mathematics, with DeltaNet's inputs stored by key head."""

from typing import Any

import torch
from torch import Tensor

from ..spec import DecoderSpec
from ..tensor_names import Stored, TensorNames
from . import llama, qwen3_5, qwen3_5_moe, qwen3_moe


def spec(config: Any) -> DecoderSpec:
    mixture, dense = qwen3_5_moe.mixture(config, config.norm_topk_prob), llama.dense(config)
    return qwen3_5.outline(config, [mixture if sparse else dense for sparse in qwen3_moe.has_experts(config)])


def tensor_names(config: Any) -> TensorNames:
    heads, key = config.linear_num_key_heads, config.linear_key_head_dim
    group = config.linear_num_value_heads // heads
    value = group * config.linear_value_head_dim

    def by_kind(rows: Tensor) -> Tensor:
        qkvz, ba = (part.unflatten(0, (heads, -1)) for part in rows.tensor_split([2 * heads * (key + value)]))
        kinds = (*qkvz.split([key, key, value, value], dim=1), *ba.split(group, dim=1))
        return torch.cat([kind.flatten(0, 1) for kind in kinds])

    inputs = Stored((f"{qwen3_5.DELTA}.in_proj_qkvz", f"{qwen3_5.DELTA}.in_proj_ba"), convert=by_kind)
    parts = qwen3_5.parts(config) | qwen3_5_moe.expert_parts(config) | {"delta_in": inputs}
    return TensorNames(parts, llama.PREFIX, qwen3_5.UNUSED, qwen3_5.PREDICTOR)
