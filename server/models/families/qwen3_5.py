"""Qwen3.5 and Qwen3.6, alone or out of a multimodal checkpoint: Gated DeltaNet, with some gated attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..spec import Attention, DecoderSpec, Dense, GatedDelta, Layer, Mixture, require
from ..tensor_names import Stored, TensorNames
from ..vision import Vision
from . import gemma, llama, qwen3, qwen3_vl

DELTA = "layers.{}.linear_attn"
PREFIX = r"(model\.|language_model\.)+"
UNUSED = r"(^|\.)(visual|mtp)\."
PREDICTOR = "mtp."


def spec(config: Any) -> DecoderSpec:
    return outline(config, [llama.dense(config)] * config.num_hidden_layers)


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(parts(config), PREFIX, UNUSED, PREDICTOR)


def vision(config: Any, spec: DecoderSpec) -> Vision:
    config.vision_config.deepstack_visual_indexes = []  # Its encoder has no such outputs.
    return qwen3_vl.vision(config, spec, sections=(11, 11, 10))


def outline(config: Any, feed_forwards: Sequence[Dense | Mixture]) -> DecoderSpec:
    require(config, hidden_act="silu", attn_output_gate=True)
    bias = config.attention_bias
    mixers: dict[str, Attention | GatedDelta] = {
        # Text has the same position on all three of mrope's axes, which makes it plain RoPE.
        "full_attention": Attention(
            llama.rotary(config), head_norms=True, gated=True, qkv_bias=bias, out_bias=bias
        ),
        "linear_attention": GatedDelta(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        ),
    }
    spec = llama.outline(config, map(Layer, [mixers[kind] for kind in config.layer_types], feed_forwards))
    if getattr(config, "mtp_num_hidden_layers", 1) != 1 or getattr(
        config, "mtp_use_dedicated_embeddings", False
    ):
        return spec
    return replace(spec, predictor=Layer(mixers["full_attention"], feed_forwards[-1]))


def parts(config: Any) -> dict[str, str | Stored]:
    heads = llama.heads(config)

    def gates_last(rows: Tensor) -> Tensor:
        """Each query head is stored with its gate."""
        end = 2 * heads.query * heads.size
        queries, gates = rows[:end].unflatten(0, (heads.query, 2, -1)).unbind(1)
        return torch.cat((queries.flatten(0, 1), rows[end:], gates.flatten(0, 1)))

    norms = {f"predictor_{name}_norm": f"pre_fc_norm_{name}" for name in ("embedding", "hidden")}
    return gemma.with_offset_norms(llama.PARTS | qwen3.HEAD_NORMS | norms) | {
        "predictor_join": "fc",
        "qkv": Stored(llama.QKV.modules, convert=gates_last),
        "delta_in": Stored(tuple(f"{DELTA}.in_proj_{name}" for name in ("qkv", "z", "b", "a"))),
        "delta_convolution": f"{DELTA}.conv1d",
        "delta_log_rates": Stored.bare(f"{DELTA}.A_log"),
        "delta_step_bias": Stored.bare(f"{DELTA}.dt_bias"),
        "delta_gain": f"{DELTA}.norm",
        "delta_out": f"{DELTA}.out_proj",
    }
