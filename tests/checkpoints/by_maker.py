"""Quantizes a model with the compressed-tensors library, rounding each weight to the nearest."""

import copy

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


@torch.no_grad()
def save_compressed(model, preset, folder, group=None):
    """Consumes the model, and returns a copy with the rounded values. `group` replaces the preset's size."""
    rounded, scheme = copy.deepcopy(model), quantization.preset_name_to_scheme(preset, ["Linear"])
    weights = scheme.weights
    weights.group_size = group or weights.group_size
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        weight, overall = module.weight, getattr(module, "weight_global_scale", None)
        if overall is not None:
            overall.copy_(generate_gparam(weight.min(), weight.max()))
        down, across = module.weight_scale.shape
        blocks = weight.view(down, len(weight) // down, across, -1)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights, overall)
        module.weight_scale.copy_(scales)
        if not weights.symmetric:
            module.weight_zero_point.copy_(zeros)
        values = quantization.fake_quantize(weight, module.weight_scale, zeros, weights, global_scale=overall)
        rounded.get_submodule(name).weight.copy_(values)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return rounded
