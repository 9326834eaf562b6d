"""ModelOpt: FP8, and NVFP4, which is E2M1 with an E4M3 scale for every 16 columns and a global one."""

from typing import Any

import torch

from . import fp8
from .format import FLOATS, Codes, Format, Module, Scheme, Unsupported, is_listed, split_words


def parse(config: Any) -> Format:
    """hf_quant_config.json nests its settings, and config.json may or may not."""
    settings = config.get("quantization") or config
    skipped = settings.get("exclude_modules") or settings.get("ignore")
    if settings["quant_algo"] == "MIXED_PRECISION":
        own, usual = {name: _scheme(layer) for name, layer in settings["quantized_layers"].items()}, None
    else:
        own, usual = {}, _scheme(settings)

    def scheme_by_name(name: str) -> Scheme | None:
        experts = "".join(name.partition(".experts")[:2])  # which may have one entry between them
        return None if is_listed(name, skipped) else own.get(name, own.get(experts, usual))

    return Format(scheme_by_name, [usual] if usual else list(dict.fromkeys(own.values())), _read)


def _scheme(settings: Any) -> Scheme:
    algorithm, group = settings["quant_algo"], settings.get("group_size")
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return Scheme("fp4", group or 16, scale_dtype=torch.bfloat16, global_scale=True)
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", None):  # None: only the cache was calibrated
        return fp8.scheme_for(None)
    if algorithm == "FP8_PB_WO":
        return fp8.scheme_for([group or 128] * 2)
    raise Unsupported(f"modelopt's {algorithm}")


def _read(module: Module, scheme: Scheme) -> Codes | None:
    if scheme.coding == "fp8":
        return fp8.read(module, scheme)
    if module.dtype("weight") != torch.uint8:
        return None
    octets = module.read("weight", [torch.uint8], (None, module.columns // 2))
    scales = module.read("weight_scale", [torch.float8_e4m3fn], (len(octets), scheme.groups(module.columns)))
    global_scale = module.read("weight_scale_2", FLOATS, (), (1,)).float()
    return Codes("fp4", split_words(octets, 4), scheme.group, scales, global_scale=global_scale)
