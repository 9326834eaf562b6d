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
    layers = list(dense.layers)
    for i in range(config.decoder_sparse_step - 1, len(layers), config.decoder_sparse_step):
        if mixture.experts and i not in config.mlp_only_layers:
            layers[i] = replace(layers[i], feed_forward=mixture)
    return replace(dense, layers=tuple(layers))


def tensor_names(config: Any) -> TensorNames:
    experts = [f"layers.{{}}.mlp.experts.{i}" for i in range(config.num_experts)]
    parts: dict[str, str | Stored] = {
        "router": "layers.{}.mlp.gate",
        "experts_up": Stored(
            tuple(f"{expert}.{half}" for expert in experts for half in ("gate_proj", "up_proj")),
            otherwise="layers.{}.mlp.experts.gate_up_proj",
        ),
        "experts_down": Stored(
            tuple(f"{expert}.down_proj" for expert in experts), otherwise="layers.{}.mlp.experts.down_proj"
        ),
    }
    return TensorNames(llama.PARTS | qwen3.HEAD_NORMS | parts, llama.PREFIX)
