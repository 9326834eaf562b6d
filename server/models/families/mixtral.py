"""Mixtral: Mistral with experts."""

from typing import Any

from ..layout import Layout, Stored
from ..spec import Attention, DecoderSpec, Layer, Mixture, activation
from . import llama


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


def layout(config: Any) -> Layout:
    experts = [f"layers.{{}}.block_sparse_moe.experts.{i}" for i in range(config.num_local_experts)]
    parts = {
        "router": Stored(("layers.{}.block_sparse_moe.gate",), otherwise="layers.{}.mlp.gate.weight"),
        "experts_up": Stored(
            tuple(f"{expert}.{half}" for expert in experts for half in ("w1", "w3")),
            otherwise="layers.{}.mlp.experts.gate_up_proj",
        ),
        "experts_down": Stored(
            tuple(f"{expert}.w2" for expert in experts), otherwise="layers.{}.mlp.experts.down_proj"
        ),
    }
    return Layout(llama.PARTS | parts, llama.PREFIX)
