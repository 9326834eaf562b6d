"""A tiny Llama, saved in each of the published FP8 formats."""

import copy

import pytest
import torch
from slotline.server.errors import StartupError
from slotline.server.kernels.quantized import FP8

from tests.models.direct import assert_matches, load
from tests.models.tiny import Tiny, tiny

from .test_checkpoints import rewritten, without
from .test_sharding import load_shards

WHOLE = 10**6
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


BF16, F32 = torch.bfloat16, torch.float32
# The config, the block that shares a scale, and the scales' name and dtype.
FORMATS = {
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, (WHOLE, WHOLE), "_scale", F32),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, (WHOLE, WHOLE), "_scale", F32),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, (1, WHOLE), "_scale", F32),
    "compressed": (compressed(strategy="channel", block_structure=None), (1, WHOLE), "_scale", BF16),
    "blocks": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, (128, 128), "_scale_inv", BF16),
    "exponents": ({"quant_method": "fp8", "scale_fmt": "ue8m0"}, (128, 128), "_scale_inv", torch.uint8),
    "compressed blocks": (compressed(block_structure=[64, 32]), (64, 32), "_scale", BF16),
}


def save(kind, folder, then=dict):
    """Returns the checkpoint with its oracle, and its FP8 tensors."""
    config, (rows, columns), suffix, scale_dtype = FORMATS[kind]
    oracle, saved = copy.deepcopy(tiny("llama").oracle), {}
    for name, weight in oracle.state_dict().items():
        if name.endswith("_proj.weight"):
            blocks = [band.split(columns, dim=1) for band in weight.split(rows)]
            scales = torch.tensor([[b.abs().max() / 440 for b in band] for band in blocks])
            if scale_dtype == torch.uint8:
                stored = (scales.log2().ceil() + 127).to(scale_dtype)
                scales = 2.0 ** (stored.float() - 127)
            else:
                stored = scales = scales.to(scale_dtype)
            saved[name] = torch.empty_like(weight, dtype=FP8)
            for band, band_scales, values in zip(blocks, scales, saved[name].split(rows), strict=True):
                for block, scale, into in zip(band, band_scales, values.split(columns, dim=1), strict=True):
                    block.copy_(into.copy_(block / scale).float() * scale)
            saved[name + suffix] = stored.squeeze() if rows == WHOLE else stored
            saved[name.replace("weight", "input_scale")] = torch.tensor(0.1)
    saved["model.layers.0.self_attn.k_scale"] = torch.tensor(0.1)
    rewritten("llama", folder, lambda tensors: then(tensors | saved), quantization_config=config)
    return Tiny(folder, oracle), saved


@pytest.mark.parametrize("kind", FORMATS)
def test_a_device_without_fp8_computes_with_the_stored_values(kind, tmp_path):
    model, _ = save(kind, tmp_path)
    assert_matches(load(tmp_path), model)


@pytest.mark.parametrize("kind", ["fp8", "compressed"])
def test_stored_values_are_not_rounded_again(kind, tmp_path):
    _, saved = save(kind, tmp_path)
    layer = "model.layers.0.self_attn.{}_proj.weight"
    stored = [saved[layer.format(letter)].float() for letter in "qkv"]
    whole = load(tmp_path, dtype="bfloat16", quantize="fp8")._layers[0].qkv.weight
    assert torch.equal(whole.values.float(), torch.cat(stored))
    second = load_shards(tmp_path, 2, dtype="bfloat16", quantize="fp8")[1]._layers[0].qkv.weight
    assert torch.equal(second.values.float(), torch.cat([matrix.chunk(2)[1] for matrix in stored]))


@pytest.mark.parametrize(("quantize", "error"), [("fp8", 0.03), ("int8", 0.01)])
def test_blocks_become_rows(quantize, error, tmp_path):
    model, _ = save("blocks", tmp_path)
    attention = model.oracle.model.layers[0].self_attn
    stored = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    loaded = load(tmp_path, quantize=quantize)._layers[0].qkv.weight.widened()
    assert (loaded - stored).norm() < error * stored.norm()


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (without(f"{Q_PROJ}_scale"), "q_proj.weight is torch.float8_e4m3fn"),
        (lambda tensors: tensors | {f"{Q_PROJ}_scale": torch.tensor(127)}, "scales of .* are torch.int64"),
        (lambda tensors: tensors | {f"{Q_PROJ}_scale": torch.ones(7, 7)}, r"its scales are \[7, 7\]"),
    ],
)
def test_missing_or_misshapen_scales_are_refused(then, message, tmp_path):
    save("fp8", tmp_path, then)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (compressed(type="int"), "with compressed-tensors.*not supported"),
        (compressed(num_bits=4), "with compressed-tensors.*not supported"),
        (compressed() | {"transform_config": {"config_groups": {"v": {}}}}, "not supported"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "with modelopt.*not supported"),
        ({"quant_method": "fp8", "weight_block_size": [0, 0]}, "not valid"),
        ({"quant_method": "compressed-tensors"}, "not valid"),
    ],
)
def test_other_schemes_are_refused(config, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        load(rewritten("llama", tmp_path, quantization_config=config))
