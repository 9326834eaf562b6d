"""Checkpoints laid out as published ones are, which is not always as transformers saves them today.

The names are those in indexes and listings of published checkpoints, with their shapes scaled down.
Loading fails if it misses a tensor, leaves one unread or finds one in another shape.
"""

import itertools
import json
import re

import pytest
import torch
from safetensors.torch import save_file

from .direct import load
from .tiny import GEMMA4_EXPERTS, VOCABULARY, tiny

HIDDEN = 240
TEXT = "model.language_model."


def under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def mlp(name, width):
    return {f"{name}.{{gate,up}}_proj.weight": (width, HIDDEN), f"{name}.down_proj.weight": (HIDDEN, width)}


def ends(prefix):
    return {f"{prefix}embed_tokens.weight": (VOCABULARY, HIDDEN), f"{prefix}norm.weight": (HIDDEN,)}


HEAD = {"lm_head.weight": (VOCABULARY, HIDDEN)}
NORMS = {"{input,post_attention}_layernorm.weight": (HIDDEN,)}
ONE_BY_ONE = mlp("mlp.experts.{0,1,2,3,4,5,6}", 72)
STACKED = {"experts.gate_up_proj": (7, 2 * 72, HIDDEN), "experts.down_proj": (7, HIDDEN, 72)}
QWEN_SHARED = mlp("mlp.shared_expert", 72) | {
    "mlp.gate.weight": (7, HIDDEN),
    "mlp.shared_expert_gate.weight": (1, HIDDEN),
}
QWEN3_5_INPUTS = {"qkv.weight": (336, HIDDEN), "z.weight": (240, HIDDEN), "{a,b}.weight": (6, HIDDEN)}
QWEN3_NEXT_INPUTS = {"qkvz.weight": (576, HIDDEN), "ba.weight": (12, HIDDEN)}
QWEN_UNUSED = dict.fromkeys(
    (
        "model.visual.{blocks.0.attn.qkv,merger.linear_fc1,patch_embed.proj,pos_embed}.weight",
        "mtp.{fc,norm,pre_fc_norm_embedding,pre_fc_norm_hidden,layers.0.self_attn.q_norm}.weight",
    ),
    (1,),
)


def hybrid(prefix, inputs, feed_forward):
    delta = under("in_proj_", inputs) | {
        "{A_log,dt_bias}": (6,),
        "conv1d.weight": (336, 1, 4),
        "norm.weight": (40,),
        "out_proj.weight": (HIDDEN, 240),
    }
    attention = {
        "q_proj.weight": (2 * 480, HIDDEN),
        "{k,v}_proj.weight": (160, HIDDEN),
        "o_proj.weight": (HIDDEN, 480),
        "{q,k}_norm.weight": (80,),
    }
    layers = under("{0,2}.linear_attn.", delta) | under("1.self_attn.", attention)
    return HEAD | ends(prefix) | under(f"{prefix}layers.", layers | under("{0,1,2}.", NORMS | feed_forward))


def glm4_moe_lite():
    """The last layer is for multi-token prediction."""
    attention = {
        "q_a_proj.weight": (56, HIDDEN),
        "q_a_layernorm.weight": (56,),
        "q_b_proj.weight": (6 * (40 + 24), 56),
        "kv_a_proj_with_mqa.weight": (72 + 24, HIDDEN),
        "kv_a_layernorm.weight": (72,),
        "kv_b_proj.weight": (6 * (40 + 80), 72),
        "o_proj.weight": (HIDDEN, 480),
    }
    router = {"mlp.gate.weight": (7, HIDDEN), "mlp.gate.e_score_correction_bias": (7,)}
    layers = (
        under("{0,1,2,3}.", NORMS | under("self_attn.", attention))
        | mlp("0.mlp", 328)
        | under("{1,2,3}.", router | ONE_BY_ONE | mlp("mlp.shared_experts", 72))
        | {"3.{eh_proj,embed_tokens,enorm,hnorm,shared_head.head,shared_head.norm}.weight": (1,)}
    )
    return HEAD | ends("model.") | under("model.layers.", layers)


def gemma4_with_experts():
    """The second layer's keys are its values."""
    every = NORMS | STACKED | mlp("mlp", 328)
    every |= {
        "{pre,post}_feedforward_layernorm{,_2}.weight": (HIDDEN,),
        "{post_feedforward_layernorm_1.weight,router.scale}": (HIDDEN,),
        "router.proj.weight": (7, HIDDEN),
        "router.per_expert_scale": (7,),
        "layer_scalar": (1,),
    }
    layers = under("{0,1}.", every)
    for index, projections, kv_heads, size in ((0, "{k,v}", 2, 80), (1, "k", 1, 96)):
        attention = {
            "q_proj.weight": (6 * size, HIDDEN),
            f"{projections}_proj.weight": (kv_heads * size, HIDDEN),
            "o_proj.weight": (HIDDEN, 6 * size),
            "{q,k}_norm.weight": (size,),
        }
        layers |= under(f"{index}.self_attn.", attention)
    return (
        ends(TEXT)
        | under(f"{TEXT}layers.", layers)
        | {"model.embed_vision.embedding_projection.weight": (1,)}
    )


# The tiny model whose config is used, changes to that config, and the tensors.
LAYOUTS = {
    "qwen3.5": ("qwen3.5-multimodal", {}, hybrid(TEXT, QWEN3_5_INPUTS, mlp("mlp", 328)) | QWEN_UNUSED),
    "qwen3.5-moe-stacked": (
        "qwen3.5-moe-multimodal",
        {},
        hybrid(TEXT, QWEN3_5_INPUTS, under("mlp.", STACKED) | QWEN_SHARED) | QWEN_UNUSED,
    ),
    # A text model's config, with a multimodal model's names.
    "qwen3.5-moe-fine-tune": ("qwen3.5-moe", {}, hybrid(TEXT, QWEN3_5_INPUTS, ONE_BY_ONE | QWEN_SHARED)),
    "qwen3-next": (
        "qwen3-next",
        {"mlp_only_layers": []},
        hybrid("model.", QWEN3_NEXT_INPUTS, ONE_BY_ONE | QWEN_SHARED),
    ),
    "glm4-moe-lite": ("glm4-moe-lite", {"num_nextn_predict_layers": 1}, glm4_moe_lite()),
    "gemma4-moe": ("gemma4", GEMMA4_EXPERTS, gemma4_with_experts()),
}


def expand(pattern):
    """As a shell expands braces."""
    return map("".join, itertools.product(*(piece.split(",") for piece in re.split("[{}]", pattern))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tensor_is_read_or_known_to_be_unused(layout, tmp_path):
    name, changes, shapes = LAYOUTS[layout]
    config = json.loads((tiny(name).folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    tensors = {name: torch.ones(shape) for pattern, shape in shapes.items() for name in expand(pattern)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert load(tmp_path).dimensions.hidden_size == HIDDEN
