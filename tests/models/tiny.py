"""Tiny random checkpoints of every family, each with the transformers model that is its oracle.

    model = tiny("gemma2")
    model.folder                     # to serve; it has no tokenizer
    model.logprobs(prompt, answer)   # the oracle's, in float32

Shapes are odd, no bias is zero, no norm is one, and windows are far shorter than the prompts.
"""

import copy
import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedModel,
)

from . import repacked

VOCABULARY, CONTEXT, WINDOW = 517, 256, 11

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
# Families share shapes, so that on a GPU they share compiled kernels.
_UNGROUPED = _TOKENS | {"hidden_size": 240, "num_hidden_layers": 2, "num_attention_heads": 3}
_GPT = _UNGROUPED | {"max_position_embeddings": CONTEXT}
_PLAIN = _GPT | {"intermediate_size": 328, "num_key_value_heads": 3, "rms_norm_eps": 1e-2}
LLAMA = _PLAIN | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 80}
_WINDOWED = LLAMA | {"sliding_window": WINDOW}
_QWEN = _WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}
_GEMMA2 = _WINDOWED | {"query_pre_attn_scalar": 50}
_GEMMA3 = _GEMMA2 | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50_000.0},
    },
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}
_HYBRID = LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.3},
}
_MROPE = {"rope_parameters": _HYBRID["rope_parameters"] | {"mrope_section": [4, 4, 4]}}
_SHARED_EXPERT = {
    "moe_intermediate_size": 72,
    "shared_expert_intermediate_size": 72,
    "num_experts": 7,
    "num_experts_per_tok": 3,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 240}
_MISTRAL3 = {"vision_config": _VISION | {"model_type": "pixtral"}, "tie_word_embeddings": False}
_MINISTRAL3 = LLAMA | {
    "model_type": "ministral3",
    "max_position_embeddings": 16 * CONTEXT,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "llama_4_scaling_beta": 0.1}
    | {"original_max_position_embeddings": CONTEXT, "mscale": 1.0, "mscale_all_dim": 1.0},
}
GPT_OSS = _WINDOWED | {
    "intermediate_size": 72,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "truncate": False}
    | {"original_max_position_embeddings": CONTEXT // 4},
}
_GEMMA4 = _WINDOWED | {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 96,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 6.0,
}
_GEMMA4_SMALL = {  # as in E2B
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCABULARY,
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "moe_intermediate_size": 72,
    "num_experts": 7,
    "top_k_experts": 3,
}
_GROUPS = {
    "num_hidden_layers": 3,
    "moe_intermediate_size": 72,
    "n_routed_experts": 15,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.3,
    "first_k_dense_replace": 1,
}
_ONE_GROUP = _GROUPS | {"n_routed_experts": 7, "n_group": 1, "topk_group": 1}
_LATENT = _PLAIN | {
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "q_lora_rank": 56,
    "kv_lora_rank": 72,
    "qk_nope_head_dim": 40,
    "qk_rope_head_dim": 24,
    "v_head_dim": 80,
}
_DEEPSEEK_YARN = GPT_OSS["rope_parameters"] | {"truncate": True, "mscale": 1.0, "mscale_all_dim": 0.7}
_T5 = _TOKENS | {
    "d_model": 240,
    "d_ff": 328,
    "num_heads": 3,
    "d_kv": 48,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 12,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": 0,
}

# Each name's model_type and config.
_RECIPES = {
    "llama": ("llama", LLAMA),
    "llama-biased": (
        "llama",
        LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", _WINDOWED),
    "mistral3": ("mistral3", _MISTRAL3 | {"text_config": LLAMA | {"model_type": "mistral"}}),
    "ministral3": ("mistral3", _MISTRAL3 | {"text_config": _MINISTRAL3, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", _WINDOWED | {"intermediate_size": 72, "num_local_experts": 5}),
    "qwen2": ("qwen2", _QWEN | {"num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 96}),
    "qwen3": ("qwen3", _QWEN),
    "qwen3-moe": (
        "qwen3_moe",
        LLAMA
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "moe_intermediate_size": 72}
        | {"num_experts": 7, "num_experts_per_tok": 3, "norm_topk_prob": False},
    ),
    "qwen3.5": ("qwen3_5_text", _HYBRID | _MROPE),
    "qwen3.5-moe": ("qwen3_5_moe_text", _HYBRID | _MROPE | _SHARED_EXPERT),
    "qwen3.5-multimodal": ("qwen3_5", {"text_config": _HYBRID | _MROPE, "vision_config": _QWEN_VISION}),
    "qwen3.5-moe-multimodal": (
        "qwen3_5_moe",
        {"text_config": _HYBRID | _MROPE | _SHARED_EXPERT, "vision_config": _QWEN_VISION},
    ),
    "qwen3-next": (
        "qwen3_next",
        _HYBRID | _SHARED_EXPERT | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "qwen3-vl": (
        "qwen3_vl",
        {
            "text_config": LLAMA
            | {
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 500.0,
                    "mrope_section": [16, 12, 12],
                }
            },
            "vision_config": _QWEN_VISION | {"depth": 3, "deepstack_visual_indexes": [0, 1]},
        },
    ),
    "smolvlm": (
        "idefics3",
        {"text_config": LLAMA | {"model_type": "llama"}, "vision_config": _VISION, "pad_token_id": 0},
    ),
    "gemma": ("gemma", LLAMA),
    "gemma2": ("gemma2", _GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-five-to-one": (
        "gemma3_text",
        _GEMMA3 | {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    ),
    "gemma3-multimodal": (
        "gemma3",
        {"text_config": _GEMMA3, "vision_config": _VISION, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | {"attention_k_eq_v": True}),
    "gemma4-small-multimodal": (
        "gemma4",
        {"text_config": _GEMMA4 | _GEMMA4_SMALL, "vision_config": _VISION | {"num_key_value_heads": 1}},
    ),
    "gemma4-everything": (
        "gemma4_text",
        _GEMMA4 | _GEMMA4_SMALL | GEMMA4_EXPERTS | {"attention_k_eq_v": True},
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "glm4-moe": ("glm4_moe", LLAMA | _GROUPS | {"use_qk_norm": True, "attention_bias": True}),
    "glm4-moe-lite": ("glm4_moe_lite", _LATENT | _ONE_GROUP),
    "deepseek-v3": ("deepseek_v3", _LATENT | _GROUPS | {"rope_parameters": _DEEPSEEK_YARN}),
    "deepseek-v3-plain": (
        "deepseek_v3",
        _LATENT | _ONE_GROUP | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "phi3": (
        "phi3",
        _PLAIN | {"num_key_value_heads": 1, "sliding_window": WINDOW, "partial_rotary_factor": 0.75},
    ),
    "glm": ("glm", LLAMA),
    "glm4": ("glm4", LLAMA),
    "bloom": ("bloom", _UNGROUPED),
    "starcoder": ("gpt_bigcode", _GPT),
    "starcoder-multi-head": ("gpt_bigcode", _GPT | {"multi_query": False}),
    "starcoder2": ("starcoder2", _WINDOWED),
    "gpt2": ("gpt2", _GPT | {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neo": ("gpt_neo", _GPT | {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW}),
    "gpt-neox": ("gpt_neox", _GPT | {"intermediate_size": 328, "rotary_pct": 0.25}),
    "t5": ("t5", _T5),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "baichuan-7b": ("llama", _PLAIN),
    "baichuan2-13b": ("llama", _PLAIN | {"vocab_size": 125_696, "hidden_size": 48}),
    "qwen1": ("qwen2", _PLAIN | {"rope_theta": 500.0}),
    "chatglm2-32k": ("glm", LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 16.0}}),
    "chatglm3": ("glm", LLAMA | {"rope_theta": 500_000.0}),
}
# transformers has no class for these, so the equivalent model above is saved under their names.
_REPACKED = {
    "baichuan-7b": repacked.baichuan_7b,
    "baichuan2-13b": repacked.baichuan2_13b,
    "qwen1": repacked.qwen1,
    "chatglm2-32k": functools.partial(repacked.chatglm, rope_ratio=16),
    "chatglm3": functools.partial(repacked.chatglm, rope_ratio=50),
}
NAMES = list(_RECIPES)
# A GPU spends its time compiling, and these have no kernel that another lacks.
CPU_ONLY = ["qwen3-vl", "smolvlm", "gemma4", "gemma4-small-multimodal", "deepseek-v3", "deepseek-v3-plain"]


@dataclass(frozen=True)
class Tiny:
    folder: Path | str
    oracle: PreTrainedModel

    @property
    def encoder_decoder(self):
        return self.oracle.config.is_encoder_decoder

    @torch.inference_mode()
    def logprobs(self, prompt, answer):
        """[n, V]: a row for each prompt token after the first (a decoder only), then for the answer's."""

        def batch(ids):
            return torch.tensor([ids], device=self.oracle.device)

        if self.encoder_decoder:
            start = self.oracle.config.decoder_start_token_id
            output = self.oracle(
                batch(prompt), decoder_input_ids=batch([start, *answer][:-1]), use_cache=False
            )
        else:
            output = self.oracle(batch([*prompt, *answer][:-1]), use_cache=False)
        return output.logits[0].float().log_softmax(-1).cpu()

    def cast(self, dtype):
        """As `from_pretrained(dtype=...)` would give it: rotary frequencies stay in float32."""
        oracle = copy.deepcopy(self.oracle)
        for parameter in oracle.parameters():
            parameter.data = parameter.data.to(dtype)
        return Tiny(self.folder, oracle)


@functools.cache
def _root():
    return tempfile.TemporaryDirectory(prefix="tiny-models-")


@functools.cache
def tiny(name):
    """Shared by all tests: copy the folder or the oracle before changing it."""
    folder = Path(_root().name, name)
    model_type, settings = _RECIPES[name]
    oracle = random_model(model_type, settings)
    if name in _REPACKED:
        _REPACKED[name](oracle, folder)
    else:
        oracle.save_pretrained(folder)
    return Tiny(folder, oracle)


@torch.no_grad()
def random_model(model_type, settings):
    """Every matrix keeps its input's scale, so that each part of the model moves the logits."""
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if "vision_config" in settings:
        kind = AutoModelForImageTextToText
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    if settings.get("tie_word_embeddings") is False:  # T5's class ties them regardless
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        config.tie_word_embeddings = False
    generator = torch.Generator().manual_seed(0)
    learned = [
        (n, buffer) for n, buffer in model.named_buffers() if n.endswith(("_scalar", "correction_bias"))
    ]
    for name, parameter in [*model.named_parameters(), *learned]:
        values = torch.randn(parameter.shape, generator=generator)
        if name.endswith((".bias", "proj_bias", "correction_bias")):
            values *= 0.3
        elif name.endswith(".A_log"):
            values = 0.5 * values - 6  # a slow decay, so that a lost or reused state shows to the end
        elif parameter.ndim == 1:
            less_one = model_type.startswith(("gemma", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
            values = 0.3 * values + (0 if less_one and not model_type.startswith("gemma4") else 1)
            values *= _gain(model_type, name)
        elif "relative_attention_bias" not in name:
            values *= _gain(model_type, name) / parameter.shape[-1] ** 0.5
        parameter.copy_(values.bfloat16())  # so that loading in bfloat16 rounds nothing
    return model


def _gain(model_type, name):
    if name.endswith(("gate.weight", "router.weight")):
        return 3  # a decisive router: the expert that rounding may swap has little weight
    if model_type in ("t5", "gpt_neo") and name.endswith((".q.weight", "q_proj.weight")):
        return 0.15  # these do not scale their scores
    if model_type.startswith("gemma4"):  # It does not scale its scores, and it scales its router down.
        return {"q_norm.weight": 0.15, "router.scale": 45}.get(".".join(name.split(".")[-2:]), 1)
    if model_type == "gpt_oss":  # so that gates reach their clamp, and sinks take a real share
        return {"gate_up_proj": 3, "down_proj": 0.3, "sinks": 3}.get(name.split(".")[-1], 1)
    if name == "shared.weight":
        return 16  # T5 scales a tied head down
    return 1
