"""Tiny models, saved in each published format, against transformers on the same values."""

import functools
import json
import re
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from slotline.server.checkpoints import model_loader, quantization
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.checkpoints.sources import Placeholders
from slotline.server.checkpoints.weights import LoadedWeights
from slotline.server.errors import StartupError
from slotline.server.kernels import cpu, reference
from slotline.server.kernels.grouped import Grouped
from slotline.server.kernels.quantized import FP8, Joined, Quantized
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from tests.models.direct import ANSWER, PROMPT, assert_matches, edited_copy, load, logprobs
from tests.models.test_families import converse, error_ratio, oracle_logprobs, served_logprobs
from tests.models.tiny import GPT_OSS, LLAMA, Tiny, random_model, tiny
from tests.serving import serve

from . import packers
from .test_checkpoints import WEIGHTS, without
from .test_sharding import sharded_logprobs

WHOLE = 10**6
C_PRODUCTS = SimpleNamespace(**vars(reference) | {"linear": cpu.linear, "mix_experts": cpu.mix_experts})
UP = "model.layers.0.mlp.up_proj"
# Two ranks cut a group of the feed-forward width in half.
_DENSE = LLAMA | {"hidden_size": 256, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "shared_expert_intermediate_size": 192,
}
MODELS = {
    "llama": ("llama", _DENSE | {"attention_bias": True}),
    "moe": ("qwen3_moe", _DENSE | _EXPERTS | {"mlp_only_layers": [0]}),
    "hybrid": ("qwen3_5_moe_text", _DENSE | _EXPERTS | _HYBRID),
}


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False} | settings


def compressed(packing="pack-quantized", **weights):
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "group_size": 64} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


def compressed_fp8(**weights):
    return compressed("float-quantized", type="float", num_bits=8, group_size=None, **weights)


def scaled(block, dtype=torch.float32):
    return partial(packers.fp8, block=block, leaf="weight_scale", dtype=dtype)


FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, packers.awq),
    "gptq": (gptq(), packers.gptq),
    "gptq symmetric": (gptq(sym=True, group_size=128), partial(packers.gptq, zeros=False, group=128)),
    "gptq v2": (gptq(checkpoint_format="gptq_v2"), partial(packers.gptq, version=2)),
    "gptq act-order": (gptq(desc_act=True), partial(packers.gptq, seed=0)),
    "gptq by row": (gptq(group_size=-1), partial(packers.gptq, group=0)),
    "gptq 8 bits": (gptq(bits=8), partial(packers.gptq, bits=8)),
    "compressed": (compressed(), packers.compressed),
    "compressed zeros": (
        compressed(symmetric=False, group_size=32),
        partial(packers.compressed, zeros=True, group=32),
    ),
    "compressed act-order": (compressed(actorder="group"), partial(packers.compressed, seed=1)),
    "compressed 8 bits": (
        compressed(num_bits=8, group_size=None),
        partial(packers.compressed, bits=8, group=0),
    ),
    "compressed nvfp4": (
        compressed("nvfp4-pack-quantized", type="float", group_size=16),
        packers.compressed_nvfp4,
    ),
    "compressed mxfp4": (
        compressed("mxfp4-pack-quantized", type="float", group_size=32),
        packers.compressed_mxfp4,
    ),
    "modelopt nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, packers.modelopt_nvfp4),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, scaled((WHOLE, WHOLE))),
    "modelopt fp8": ({"producer": {"name": "modelopt"}, "quant_algo": "FP8"}, scaled((WHOLE, WHOLE))),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, scaled((1, WHOLE))),
    "compressed fp8": (compressed_fp8(strategy="channel"), scaled((1, WHOLE), torch.bfloat16)),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, packers.fp8),
    "fp8 exponents": ({"quant_method": "fp8", "scale_fmt": "ue8m0"}, partial(packers.fp8, dtype=torch.uint8)),
    "compressed fp8 blocks": (compressed_fp8(block_structure=[64, 32]), scaled((64, 32), torch.bfloat16)),
}
# One for each way in which kernels store a matrix.
LAYOUTS = ["awq", "gptq act-order", "compressed", "compressed mxfp4", "modelopt nvfp4", "fp8 blocks"]


@functools.cache
def _wide(model):
    folder = tempfile.TemporaryDirectory(prefix="wide-")
    random_model(*MODELS[model]).save_pretrained(folder.name)
    return folder


def save(folder, config, pack, model="llama", then=dict):
    """`pack` is a packer, or a dict of them by patterns for modules. None leaves a module in 16 bits."""
    source, packs = Path(_wide(model).name), pack if isinstance(pack, dict) else {"": pack}
    stored, values = {}, load_file(source / WEIGHTS)
    for name, weight in values.items():
        module = name.removesuffix(".weight")
        own = next(packer for pattern, packer in packs.items() if re.search(pattern, module))
        if own and re.search(r"_proj(_\w+)?\.weight$", name):
            tensors, values[name] = own(weight)
            stored |= {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}
        else:
            stored[name] = weight
    return _saved(folder, source, then(stored), values, config)


def _saved(folder, source, stored, values, config):
    for name, tensors, settings in (
        ("wide", values, {}),
        ("packed", stored, {"quantization_config": config}),
    ):
        contiguous = {
            key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()
        }
        save_file(contiguous, edited_copy(source, folder / name, **settings) / WEIGHTS)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return Tiny(folder / "packed", AutoModelForCausalLM.from_pretrained(folder / "wide", **options))


def matrices(folder, **options):
    """What the model is given, by part and layer."""
    found, matrix = {}, LoadedWeights.matrix

    def noted(weights, part, layer, *rest):
        found[part, layer] = matrix(weights, part, layer, *rest)
        return found[part, layer]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LoadedWeights, "matrix", noted)
        load(folder, **options)
    return found


@pytest.mark.parametrize("kind", FORMATS)
def test_dense_layers_and_experts_match_transformers_and_stay_packed(kind, tmp_path):
    model = save(tmp_path, *FORMATS[kind], "moe")
    assert_matches(load(model.folder), model)
    assert {type(matrix) for matrix in matrices(model.folder).values()} == {Grouped}


@pytest.mark.parametrize("kind", LAYOUTS)
def test_the_cpus_kernels_and_shards_match_transformers(kind, tmp_path):
    model = save(tmp_path, *FORMATS[kind], "moe")
    expected = model.logprobs(PROMPT, ANSWER)
    torch.testing.assert_close(logprobs(load(model.folder, kernels=C_PRODUCTS)), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(sharded_logprobs(model.folder, 2), expected, atol=1e-4, rtol=0)


def test_a_server_needs_no_flag(tmp_path):
    model = save(tmp_path, *FORMATS["awq"])
    with serve(model.folder, "--device", "cpu", "--kv-slots", 1024, "--step-tokens", 48) as server:
        exchanges = converse(server, encoder_decoder=False)
    torch.testing.assert_close(
        served_logprobs(exchanges), oracle_logprobs(exchanges, model), atol=1e-4, rtol=0
    )


def test_gpt_oss_as_it_is_published(tmp_path):
    """Its experts are stored with rows and columns swapped, unless they are in MXFP4."""
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    random_model("gpt_oss", GPT_OSS | sizes).save_pretrained(tmp_path / "source")
    values = load_file(tmp_path / "source" / WEIGHTS)
    stored = dict(values)
    for name in [name for name in values if name.endswith("_proj")]:
        tensors, rounded = packers.stacked_mxfp4(stored.pop(name).mT)
        values[name] = rounded.mT
        stored |= {f"{name}_{leaf}": tensor for leaf, tensor in tensors.items()}
    model = _saved(tmp_path, tmp_path / "source", stored, values, {"quant_method": "mxfp4"})
    expected = model.logprobs(PROMPT, ANSWER)
    torch.testing.assert_close(logprobs(load(model.folder, kernels=C_PRODUCTS)), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(sharded_logprobs(model.folder, 2), expected, atol=1e-4, rtol=0)
    few = logprobs(load(model.folder, kernels=C_PRODUCTS), PROMPT[:2], ANSWER[:2])  # these stay packed in C
    torch.testing.assert_close(few, model.logprobs(PROMPT[:2], ANSWER[:2]), atol=1e-4, rtol=0)
    assert isinstance(matrices(model.folder)["experts_up", 0], Grouped)


def test_stacked_experts_in_mxfp4(tmp_path):
    source = Path(_wide("moe").name)
    values = load_file(source / WEIGHTS)
    stored = {name: tensor for name, tensor in values.items() if ".experts." not in name}
    experts = "model.layers.1.mlp.experts"
    for whole, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        names = [f"{experts}.{n}.{part}_proj.weight" for n in range(4) for part in parts]
        tensors, rounded = packers.stacked_mxfp4(torch.cat([values[n] for n in names]).unflatten(0, (4, -1)))
        values |= zip(names, rounded.flatten(0, 1).chunk(len(names)), strict=True)
        stored |= {f"{experts}.{whole}_{leaf}": tensor for leaf, tensor in tensors.items()}
    model = _saved(tmp_path, source, stored, values, {"quant_method": "mxfp4"})
    assert_matches(load(model.folder), model)
    torch.testing.assert_close(
        sharded_logprobs(model.folder, 4), model.logprobs(PROMPT, ANSWER), atol=1e-4, rtol=0
    )
    for options in ({}, {"random_weights": True}):
        found = matrices(model.folder, **options)
        assert {part for (part, _), m in found.items() if isinstance(m, Grouped)} == {
            "experts_up",
            "experts_down",
        }


MIXED = (
    gptq(dynamic={r"+:.*\.v_proj": {"bits": 8}, "-:.*shared_expert": {}}),
    {
        r"in_proj_[ab]|shared_expert|layers\.0.*experts\.1\.up": None,
        r"\.v_proj": partial(packers.gptq, bits=8),
        r"\.k_proj|experts\.2": partial(packers.gptq, seed=2),
        "": partial(packers.gptq, seed=3),
    },
    "hybrid",
)


def test_the_modules_of_one_matrix_may_be_stored_in_different_ways(tmp_path):
    model = save(tmp_path, *MIXED)
    expected = model.logprobs(PROMPT, ANSWER)
    for found in (logprobs(load(model.folder, kernels=C_PRODUCTS)), sharded_logprobs(model.folder, 2)):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    kinds = {
        key: [(len(part), getattr(part, "coding", "wide")) for part in matrix.parts]
        for key, matrix in matrices(model.folder).items()
        if isinstance(matrix, Joined)
    }
    assert kinds["delta_in", 0] == [(384, "int4"), (8, "wide")]
    assert kinds["qkv", 1] == [(128, "int4"), (64, "int4"), (64, "int8"), (128, "int4")]
    assert kinds["experts_up", 0] == [(1, "int4"), (1, "wide"), (2, "int4"), (1, "wide")]
    assert kinds["experts_down", 1] == [(4, "int4"), (1, "wide")]


def test_schemes_are_told_apart_whatever_the_config_calls_the_modules(tmp_path):
    config = compressed("mixed-precision")
    config["config_groups"]["group_1"] = compressed_fp8()["config_groups"]["group_0"] | {
        "targets": ["Renamed"]
    }
    model = save(tmp_path, config, {"self_attn": scaled((1, WHOLE)), "": packers.compressed})
    assert_matches(load(model.folder), model)


def test_a_gptq_zero_of_0_borrows_from_its_neighbour(tmp_path):
    def pack(weight):
        return packers.gptq(torch.where(torch.arange(len(weight))[:, None] % 5 == 0, weight.abs(), weight))

    model = save(tmp_path, gptq(), pack)
    assert_matches(load(model.folder), model)


def test_autogptqs_biases_are_accepted_only_if_they_are_zero(tmp_path):
    model = save(tmp_path, *FORMATS["gptq"], then=lambda tensors: tensors | {f"{UP}.bias": torch.zeros(192)})
    assert_matches(load(model.folder), model)
    save(tmp_path, *FORMATS["gptq"], then=lambda tensors: tensors | {f"{UP}.bias": torch.ones(192)})
    with pytest.raises(StartupError, match=f"{UP}.bias"):
        load(model.folder)


@pytest.mark.parametrize(
    ("kind", "file", "content"),
    [
        ("modelopt nvfp4", "hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "NVFP4"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
    ],
)
def test_settings_in_a_file_of_their_own(kind, file, content, tmp_path):
    model = save(tmp_path, None, FORMATS[kind][1])
    (model.folder / file).write_text(json.dumps(content))
    assert_matches(load(model.folder), model)


def test_quantize_narrows_what_is_wide_and_never_rounds_a_row_of_fp8_again(tmp_path):
    model = save(tmp_path, FORMATS["fbgemm"][0], {"down_proj": None, "": FORMATS["fbgemm"][1]})
    plain = matrices(model.folder)
    narrowed = matrices(model.folder, quantize="fp8")
    assert isinstance(plain["down", 0], torch.Tensor)
    assert {type(matrix) for matrix in narrowed.values()} == {Quantized}
    assert torch.equal(narrowed["qkv", 0].widened(), plain["qkv", 0].widened())


@pytest.mark.parametrize(("kind", "expected"), [("fbgemm", Quantized), ("fp8 blocks", Grouped)])
def test_a_card_with_fp8_rounds_inputs_only_for_scales_by_row(kind, expected, tmp_path, monkeypatch):
    """Not even for o_proj, which is one block wide."""
    monkeypatch.setattr(quantization, "has_fp8", lambda device: True)
    assert set(map(type, matrices(save(tmp_path, *FORMATS[kind]).folder).values())) == {expected}


def test_quantize_fp8_turns_blocks_into_rows(tmp_path):
    folder = save(tmp_path, *FORMATS["fp8 blocks"]).folder
    stored = matrices(folder)["qkv", 0].widened()
    rows = matrices(folder, quantize="fp8")["qkv", 0]
    assert isinstance(rows, Quantized)
    assert (rows.widened() - stored).norm() < 0.03 * stored.norm()


CACHE_SCALES = (0.003, 700.0)  # Some keys saturate and most values vanish, so that a scale left out shows.


def attend_over_scaled_fp8(module, query, key, value, *rest, **options):
    halves = zip((key, value), CACHE_SCALES, strict=True)
    key, value = ((half / scale).clamp(-448, 448).to(FP8).float() * scale for half, scale in halves)
    return eager_attention_forward(module, query, key, value, *rest, **options)


AttentionInterface.register("over_scaled_fp8", attend_over_scaled_fp8)
AttentionMaskInterface.register("over_scaled_fp8", eager_mask)


def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path):
    places = [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")]
    scales = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale)
        for layer, names in enumerate(places)
        for name, scale in zip(names, CACHE_SCALES, strict=True)
    }
    model = save(tmp_path, *FORMATS["fp8"], then=lambda tensors: tensors | scales)
    assert_matches(load(model.folder), model)  # a wide cache has no use for them
    with serve(model.folder, "--device", "cpu", "--kv-slots", 1024, "--kv-dtype", "fp8") as server:
        exchanges = converse(server, encoder_decoder=False)
    unscaled = (served_logprobs(exchanges) - oracle_logprobs(exchanges, model)).abs().mean()
    model.oracle.set_attn_implementation("over_scaled_fp8")
    assert (served_logprobs(exchanges) - oracle_logprobs(exchanges, model)).abs().mean() < 0.02 * unscaled


@pytest.mark.parametrize("kind", ["awq", "compressed", "modelopt nvfp4", "fp8 blocks", "fbgemm"])
def test_random_weights_and_the_estimate_follow_the_config(kind, tmp_path, monkeypatch):
    config = FORMATS[kind][0] | {
        "modules_to_not_convert": ["o_proj"],
        "ignore": [r"re:.*o_proj$", "*.o_proj"],
    }
    folder = save(tmp_path, config, {"o_proj": None, "": FORMATS[kind][1]}).folder
    estimate = Placeholders(Checkpoint.open(str(folder)).format)
    real, random = (matrices(folder, random_weights=r, dtype="float16") for r in (False, True))
    for key, matrix in random.items():
        assert type(matrix) is type(real[key]) is (torch.Tensor if key[0] == "out" else Grouped)
        if key[0] != "out":
            assert [t.nbytes for t in matrix.tensors.values()] == [
                t.nbytes for t in real[key].tensors.values()
            ]
            assert matrix.widened().std() == pytest.approx(0.02, rel=0.15)
            assert matrix.widened().mean().abs() < 5e-4
    monkeypatch.setattr(model_loader, "Placeholders", lambda format: estimate)
    load(folder, dtype="float16")
    wide = sum(
        t.numel()
        for name, t in load_file(tmp_path / "wide" / WEIGHTS).items()
        if not re.search("[^o]_proj.w", name)
    )
    packed = sum(t.nbytes for m in real.values() if isinstance(m, Grouped) for t in m.tensors.values())
    assert estimate.bytes == 2 * wide + packed


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


@pytest.mark.parametrize(
    ("kind", "then", "message"),
    [
        ("awq", changed(f"{UP}.qweight", lambda t: t[:-1]), rf"{UP}.qweight \[255, 24\] where \[256, any\]"),
        ("awq", without(f"{UP}.scales"), "no tensor layers.0.mlp.up_proj.scales"),
        ("gptq", changed(f"{UP}.qweight", lambda t: t[:, :-8]), rf"{UP}.qweight \[32, 184\]"),
        ("gptq", without(f"{UP}.qzeros"), "no tensor layers.0.mlp.up_proj.qzeros"),
        ("gptq act-order", changed(f"{UP}.g_idx", lambda t: t + 1), f"{UP}.g_idx names groups"),
        (
            "compressed",
            changed(f"{UP}.weight_packed", lambda t: t[:, :-1]),
            rf"{UP}.weight_packed \[192, 31\]",
        ),
        ("compressed zeros", without(f"{UP}.weight_zero_point"), "no tensor .*up_proj.weight_zero_point"),
        ("compressed nvfp4", without(f"{UP}.weight_global_scale"), "no tensor .*up_proj.weight_global_scale"),
        ("modelopt nvfp4", without(f"{UP}.weight_scale_2"), "no tensor .*up_proj.weight_scale_2"),
        ("fp8", without(f"{UP}.weight_scale"), "no tensor .*up_proj.weight_scale"),
        ("fp8", changed(f"{UP}.weight_scale", torch.Tensor.long), rf"{UP}.weight_scale \[\] is torch.int64"),
        ("fp8", changed(f"{UP}.weight_scale", lambda t: t.expand(7, 7)), rf"{UP}.weight_scale \[7, 7\]"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(kind, then, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        load(save(tmp_path, *FORMATS[kind], then=then).folder)


@pytest.mark.parametrize("kind", ["awq", "gptq", "compressed"])
def test_a_wrong_group_size_is_refused(kind, tmp_path):
    config, pack = FORMATS[kind]
    with pytest.raises(StartupError, match=r"q_proj\.\w*scales? .*group size of 64"):
        load(save(tmp_path, config, partial(pack, group=32)).folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes, which is not supported"),
        ({"bits": 4, "group_size": 64}, "a method that it does not name"),
        ({"quant_method": "awq", "version": "gemv"}, "awq.*gemv.*not supported"),
        (gptq(bits=3), "gptq in 3 bits"),
        (gptq(checkpoint_format="marlin"), "marlin.*not supported"),
        (gptq(dynamic={"+:.*mlp": {"bits": 2}}), "gptq in 2 bits"),
        (compressed("int-quantized", num_bits=8), "int-quantized.*not supported"),
        (compressed("marlin-24"), "marlin-24.*not supported"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"v": {}}}}, "transforms.*not supported"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ, which is not supported"),
        ({"quant_method": "fp8", "weight_block_size": [0, 0]}, "not valid"),
        (gptq(dynamic={"-:(": {}}), "not valid"),
        ({"quant_method": "compressed-tensors"}, "not valid"),
    ],
)
def test_other_formats_are_refused_before_any_weights_are_needed(config, message, tmp_path):
    (edited_copy(tiny("llama").folder, tmp_path, quantization_config=config) / WEIGHTS).unlink()
    with pytest.raises(StartupError, match=message):
        Checkpoint.open(str(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*LAYOUTS, "mixed"])
def test_a_gpu_is_as_accurate_as_transformers(kind, tmp_path):
    model = save(tmp_path, *MIXED) if kind == "mixed" else save(tmp_path, *FORMATS[kind], "moe")
    sizes = ("--kv-slots", 2048, "--max-running", 4, "--step-tokens", 32)
    with serve(model.folder, "--device", "cuda", "--dtype", "bfloat16", *sizes) as server:
        exchanges = converse(server, encoder_decoder=False)
    assert error_ratio(exchanges, exact=model, rounded=model.cast(torch.bfloat16)) <= 1.5
