"""MXFP4 as gpt-oss has it: stacked experts in E2M1, with a power of two for every 32 columns."""

from typing import Any

import torch

from .format import Codes, Format, Module, Scheme, is_listed, split_words

SCHEME = Scheme("fp4", 32, scale_dtype=torch.bfloat16)


def parse(config: Any) -> Format:
    skipped = config.get("modules_to_not_convert")
    return Format(
        lambda name: SCHEME if ".experts." in name and not is_listed(name, skipped) else None, [SCHEME], _read
    )


def _read(module: Module, scheme: Scheme) -> Codes | None:
    """`gate_up_proj_blocks` stands for `gate_up_proj`. It is [E, N, K] even where that is [E, K, N]."""
    if module.dtype("blocks") is None:
        return None
    blocks = module.read("blocks", [torch.uint8], (None, None, scheme.groups(module.columns), 16))
    scales = module.read("scales", [torch.uint8, torch.float8_e8m0fnu], blocks.shape[:3])
    codes = split_words(blocks.flatten(2).flatten(0, 1), 4)[:, : module.columns]
    return Codes("fp4", codes, scheme.group, scales.view(torch.float8_e8m0fnu).flatten(0, 1))
