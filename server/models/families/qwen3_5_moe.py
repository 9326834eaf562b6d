"""Qwen3.5 and Qwen3.6 with experts, one of which is shared."""

from typing import Any

from ..spec import DecoderSpec, Mixture, require
from ..tensor_names import Stored, TensorNames
from . import qwen3_5, qwen3_moe

_SHARED = "layers.{}.mlp.shared_expert"
vision = qwen3_5.vision


def spec(config: Any) -> DecoderSpec:
    require(config, mlp_only_layers=[])
    return qwen3_5.outline(config, [mixture(config, renormalize=True)] * config.num_hidden_layers)


def tensor_names(config: Any) -> TensorNames:
    parts = qwen3_5.parts(config) | expert_parts(config)
    return TensorNames(parts, qwen3_5.PREFIX, qwen3_5.UNUSED, qwen3_5.PREDICTOR)


def mixture(config: Any, renormalize: bool) -> Mixture:
    width = config.moe_intermediate_size
    require(config, shared_expert_intermediate_size=width)
    return Mixture(width, "silu", config.num_experts, config.num_experts_per_tok, renormalize, shared=True)


def expert_parts(config: Any) -> dict[str, str | Stored]:
    """The shared expert follows the others, and its gate follows the router."""
    routed = qwen3_moe.expert_parts(config.num_experts)
    return {
        "router": routed["router"].then(f"{_SHARED}_gate"),
        "experts_up": routed["experts_up"].then(f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"),
        "experts_down": routed["experts_down"].then(f"{_SHARED}.down_proj"),
    }
