"""Gemma 4's text model, alone or out of a multimodal checkpoint. Each size has some of its mechanisms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...errors import StartupError
from ...kernels.interface import Heads
from ..rope import Rotary
from ..spec import (
    Attention,
    DecoderSpec,
    Dense,
    DenseAndMixture,
    Layer,
    LayerEmbeddings,
    LayerInput,
    Mixture,
    Rescale,
    activation,
    require,
)
from ..tensor_names import Stored, TensorNames
from ..vision import Tile, Vision
from . import gemma2, gemma3, llama, qwen3, qwen3_moe

_QUERIES, _KEYS, _ = llama.QKV.modules
_PARTS: dict[str, str | Stored] = {
    "q": _QUERIES,
    "qkk": Stored((_QUERIES, _KEYS, _KEYS)),
    "dense_post_norm": "layers.{}.post_feedforward_layernorm_1",
    "experts_norm": "layers.{}.pre_feedforward_layernorm_2",
    "experts_post_norm": "layers.{}.post_feedforward_layernorm_2",
    "router": "layers.{}.router.proj",
    "router_norm": Stored.bare("layers.{}.router.scale"),
    "expert_scales": Stored.bare("layers.{}.router.per_expert_scale"),
    "layer_embeddings": "embed_tokens_per_layer",
    "layer_projection": "per_layer_model_projection",
    "layer_projection_norm": "per_layer_projection_norm",
    "layer_input_gate": "layers.{}.per_layer_input_gate",
    "layer_input_out": "layers.{}.per_layer_projection",
    "layer_input_post_norm": "layers.{}.post_per_layer_input_norm",
    "layer_scale": Stored.bare("layers.{}.layer_scalar"),
}
_IMAGE = "<|image|>"


def spec(config: Any) -> DecoderSpec:
    if config.use_bidirectional_attention != "vision":  # which leaves text causal
        require(config, use_bidirectional_attention=False)
    after: tuple[LayerInput | Rescale, ...] = (Rescale(),)
    if width := config.hidden_size_per_layer_input:
        require(config, vocab_size_per_layer_input=config.vocab_size)
        after = (LayerInput(width, activation(config.hidden_activation)), *after)
    attentions = [_attention(config, index) for index in range(config.num_hidden_layers)]
    layers = [Layer(attention, _feed_forward(config, attention), after=after) for attention in attentions]
    if width:
        layers[0] = replace(layers[0], before=(LayerEmbeddings(config.vocab_size, len(layers), width),))
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=_heads(config, 0),
        context_length=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        layers=tuple(layers),
        embedding_scale=config.hidden_size**0.5,
        post_norms=True,
        logit_softcap=config.final_logit_softcapping or 0.0,
        overflows_float16=True,
    )


def vision(config: Any, spec: DecoderSpec) -> Vision:
    def cut(processor: Any, made: Mapping[str, Any]) -> tuple[str, list[Tile]]:
        tokens = int(made["num_soft_tokens_per_image"][0])
        inputs = {name: made[name] for name in ("pixel_values", "image_position_ids")}
        return f"<|image>{_IMAGE * tokens}<image|>", [Tile(inputs, tokens)]

    both_ways = config.text_config.use_bidirectional_attention == "vision"
    spec = gemma3.with_whole_pictures(spec, lambda attention: both_ways and attention.window > 0)
    return Vision(spec, _IMAGE, _IMAGE, cut, filler=config.text_config.pad_token_id)


def tensor_names(config: Any) -> TensorNames:
    experts = qwen3_moe.expert_parts(config.num_experts or 0, "layers.{}.experts")
    # Checkpoints may hold projections for the layers that read another's keys and values.
    readers = "|".join(map(str, range(_layers_with_cache(config), config.num_hidden_layers)))
    return TensorNames(
        {**gemma2.PARTS, **qwen3.HEAD_NORMS, **experts, **_PARTS},
        prefix=r"(model\.|language_model\.)+",
        unused=rf"(vision|audio)_tower\.|embed_(vision|audio)\.|layers\.({readers})\.self_attn\.[kv]_(proj|norm)",
    )


def _layers_with_cache(config: Any) -> int:
    return int(config.num_hidden_layers - config.num_kv_shared_layers)


def _heads(config: Any, index: int) -> Heads:
    return llama.heads(config.per_layer_config[index])


def _attention(config: Any, index: int) -> Attention:
    kind, heads, source = config.layer_types[index], _heads(config, index), None
    if index >= _layers_with_cache(config):
        alike = [i for i in range(_layers_with_cache(config)) if config.layer_types[i] == kind]
        if not alike:
            raise StartupError(f"config.json's num_kv_shared_layers leaves no {kind} layer with a cache.")
        source = alike[-1]
    return Attention(
        Rotary.from_parameters(config.rope_parameters[kind], heads.size, config.max_position_embeddings),
        scale=1.0,
        window=llama.windows(config)[index],
        heads=heads,
        head_norms=True,
        value_norm=True,
        keys_as_values=config.attention_k_eq_v and kind == "full_attention",
        cache_of=source,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )


def _feed_forward(config: Any, attention: Attention) -> Dense | DenseAndMixture:
    doubled, gelu = config.use_double_wide_mlp and attention.cache_of is not None, config.hidden_activation
    dense = Dense(config.intermediate_size * (2 if doubled else 1), activation(gelu), gated=True)
    if not config.enable_moe_block:
        return dense
    width, top_k = config.moe_intermediate_size, config.top_k_experts
    return DenseAndMixture(
        dense, Mixture(width, dense.activation, config.num_experts, top_k, renormalize=True)
    )
