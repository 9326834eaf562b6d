"""Saves a transformers model under the tensor names and config keys of a family that it has no class for."""

import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers.models.bloom.modeling_bloom import build_alibi_tensor


def baichuan_7b(model, folder):
    settings = _baichuan_settings(model.config) | {
        "max_position_embeddings": model.config.max_position_embeddings
    }
    _save(folder, settings, _with_fused_qkv(model, "W_pack"))


def baichuan2_13b(model, folder):
    """Also turns `model`, a Llama, into its equivalent: BLOOM's ALiBi for rotary, and a head of unit rows."""
    settings = _baichuan_settings(model.config) | {"model_max_length": model.config.max_position_embeddings}
    model.lm_head.weight.data *= 4
    _save(folder, settings, _with_fused_qkv(model, "W_pack"))
    model.lm_head.weight.data = F.normalize(model.lm_head.weight.data, dim=1)
    model.model.rotary_emb.inv_freq.zero_()
    model.register_forward_pre_hook(_add_alibi, with_kwargs=True)


def _add_alibi(model, arguments, keywords):
    ids, heads = arguments[0], model.config.num_attention_heads
    future = torch.full((ids.shape[1], ids.shape[1]), -torch.inf, device=ids.device).triu(1)
    bias = build_alibi_tensor(torch.ones_like(ids), heads, torch.float32) + future
    # Measured from each query, so that rounding spares the nearby keys that matter.
    bias = bias - bias.diagonal(dim1=1, dim2=2)[..., None]
    return arguments, keywords | {"attention_mask": bias[None].to(model.dtype)}


def _baichuan_settings(config):
    keys = [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "hidden_act",
        "rms_norm_eps",
    ]
    return {"model_type": "baichuan", "eos_token_id": 2} | {key: getattr(config, key) for key in keys}


def qwen1(model, folder):
    config = model.config
    settings = {
        "model_type": "qwen",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": 2 * config.intermediate_size,
        "num_hidden_layers": config.num_hidden_layers,
        "num_attention_heads": config.num_attention_heads,
        "kv_channels": config.hidden_size // config.num_attention_heads,
        "layer_norm_epsilon": config.rms_norm_eps,
        "seq_length": config.max_position_embeddings,
        "max_position_embeddings": 4 * config.max_position_embeddings,
        "rotary_emb_base": config.rope_parameters["rope_theta"],
        "rotary_pct": 1.0,
        "no_bias": True,
        "scale_attn_weights": True,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
        "tie_word_embeddings": False,
    }
    names = {
        "model.embed_tokens": "transformer.wte",
        "model.layers": "transformer.h",
        "model.norm": "transformer.ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn": "attn",
        "o_proj": "c_proj",
        "up_proj": "w1",
        "gate_proj": "w2",
        "down_proj": "c_proj",
    }
    _save(folder, settings, _renamed(_with_fused_qkv(model, "c_attn"), names))


def chatglm(model, folder, rope_ratio):
    config = model.config
    settings = {
        "model_type": "chatglm",
        "padded_vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_layers": config.num_hidden_layers,
        "num_attention_heads": config.num_attention_heads,
        "multi_query_attention": True,
        "multi_query_group_num": config.num_key_value_heads,
        "kv_channels": config.head_dim,
        "layernorm_epsilon": config.rms_norm_eps,
        "seq_length": config.max_position_embeddings,
        "rope_ratio": rope_ratio,
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "rmsnorm": True,
        "post_layer_norm": True,
        "apply_query_key_layer_scaling": True,
        "apply_residual_connection_post_layernorm": False,
        "eos_token_id": 2,
    }
    names = {
        "model.embed_tokens": "transformer.embedding.word_embeddings",
        "model.layers": "transformer.encoder.layers",
        "model.norm": "transformer.encoder.final_layernorm",
        "lm_head": "transformer.output_layer",
        "self_attn": "self_attention",
        "o_proj": "dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }
    tensors = _renamed(_with_fused_qkv(model, "query_key_value"), names)
    _save(
        folder, settings, tensors | {"transformer.rotary_pos_emb.inv_freq": model.model.rotary_emb.inv_freq}
    )


def _with_fused_qkv(model, fused):
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if "q_proj" in name]:
        pieces = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj", fused)] = torch.cat(pieces)
    return tensors


def _renamed(tensors, names):
    pattern = re.compile("|".join(map(re.escape, names)))
    return {pattern.sub(lambda match: names[match[0]], name): tensor for name, tensor in tensors.items()}


def _save(folder, settings, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "model.safetensors")
