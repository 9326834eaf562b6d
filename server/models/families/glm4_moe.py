"""GLM-4.5, 4.6 and 4.7: dense first layers, then DeepSeek-V3's experts."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..spec import Attention, DecoderSpec, Dense, Layer, Mixture, SigmoidRouter, activation, require
from ..tensor_names import Stored, TensorNames
from . import glm, llama, qwen3, qwen3_moe

QUIRKS = glm.QUIRKS
_SHARED = "layers.{}.mlp.shared_experts"


def spec(config: Any) -> DecoderSpec:
    attention = Attention(llama.rotary(config), head_norms=config.use_qk_norm, qkv_bias=config.attention_bias)
    return llama.outline(config, (Layer(attention, block) for block in feed_forwards(config)))


def tensor_names(config: Any) -> TensorNames:
    return with_experts(config, qwen3.HEAD_NORMS)


def feed_forwards(config: Any, sparse: Iterable[bool] | None = None) -> list[Dense | Mixture]:
    require(config, n_shared_experts=1, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    mixture = Mixture(
        config.moe_intermediate_size,
        activation(config.hidden_act),
        config.n_routed_experts,
        config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        shared=True,
        router=SigmoidRouter(config.n_group, config.topk_group, config.routed_scaling_factor),
    )
    if sparse is None:
        sparse = (index >= config.first_k_dense_replace for index in range(config.num_hidden_layers))
    return [mixture if has_experts else llama.dense(config) for has_experts in sparse]


def with_experts(config: Any, attention: Mapping[str, str | Stored]) -> TensorNames:
    routed = qwen3_moe.expert_parts(config.n_routed_experts)
    parts = {
        "router": routed["router"],
        "router_bias": Stored.bare("layers.{}.mlp.gate.e_score_correction_bias"),
        "experts_up": routed["experts_up"].then(f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"),
        "experts_down": routed["experts_down"].then(f"{_SHARED}.down_proj"),
    }
    # The layers for multi-token prediction are numbered on from the model's.
    extra = getattr(config, "num_nextn_predict_layers", 1)
    numbers = "|".join(str(config.num_hidden_layers + index) for index in range(extra))
    return TensorNames({**llama.PARTS, **attention, **parts}, llama.PREFIX, rf"layers\.({numbers})\.")
