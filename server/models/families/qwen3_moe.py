"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from dataclasses import replace
from typing import Any

from ..spec import DecoderSpec, Mixture, activation
from ..tensor_names import Stored, TensorNames
from . import llama, qwen3


def spec(config: Any) -> DecoderSpec:
    mixture = Mixture(
        config.moe_intermediate_size,
        activation(config.hidden_act),
        config.num_experts,
        config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
    )
    dense = qwen3.spec(config)
    layers = zip(dense.layers, has_experts(config), strict=True)
    return replace(
        dense,
        layers=tuple(replace(layer, feed_forward=mixture) if sparse else layer for layer, sparse in layers),
    )


def tensor_names(config: Any) -> TensorNames:
    return TensorNames({**llama.PARTS, **qwen3.HEAD_NORMS, **expert_parts(config.num_experts)}, llama.PREFIX)


def has_experts(config: Any) -> list[bool]:
    return [
        config.num_experts > 0
        and (i + 1) % config.decoder_sparse_step == 0
        and i not in config.mlp_only_layers
        for i in range(config.num_hidden_layers)
    ]


def expert_parts(count: int, experts: str = "layers.{}.mlp.experts") -> dict[str, Stored]:
    """The experts are stored one by one, or stacked."""
    return {
        "router": Stored(("layers.{}.mlp.gate",)),
        "experts_up": Stored(
            tuple(f"{experts}.{i}.{half}" for i in range(count) for half in ("gate_proj", "up_proj")),
            otherwise=(f"{experts}.gate_up_proj",),
        ),
        "experts_down": Stored(
            tuple(f"{experts}.{i}.down_proj" for i in range(count)), otherwise=(f"{experts}.down_proj",)
        ),
    }
