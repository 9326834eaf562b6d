"""Mixtral: Mistral with experts."""

from typing import Any

from ..spec import Attention, DecoderSpec, Layer, Mixture, activation
from ..tensor_names import Stored, TensorNames
from . import llama, mistral

QUIRKS = mistral.QUIRKS


def spec(config: Any) -> DecoderSpec:
    mixture = Mixture(
        config.intermediate_size,
        activation(config.hidden_act),
        config.num_local_experts,
        config.num_experts_per_tok,
        renormalize=True,
    )
    rotary = llama.rotary(config)
    return llama.outline(config, (Layer(Attention(rotary, window=w), mixture) for w in llama.windows(config)))


def tensor_names(config: Any) -> TensorNames:
    experts = [f"layers.{{}}.block_sparse_moe.experts.{i}" for i in range(config.num_local_experts)]
    parts = {
        "router": Stored(("layers.{}.block_sparse_moe.gate",), otherwise=("layers.{}.mlp.gate.weight",)),
        "experts_up": Stored(
            tuple(f"{expert}.{half}" for expert in experts for half in ("w1", "w3")),
            otherwise=("layers.{}.mlp.experts.gate_up_proj",),
        ),
        "experts_down": Stored(
            tuple(f"{expert}.w2" for expert in experts), otherwise=("layers.{}.mlp.experts.down_proj",)
        ),
    }
    return TensorNames(llama.PARTS | parts, llama.PREFIX)
