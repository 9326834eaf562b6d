"""FP8: E4M3 weights, with a scale to multiply by for each tensor, row or block."""

from typing import Any

import torch

from .format import FLOATS, Codes, Format, Module, Scheme, is_listed

_USUAL_BLOCK = Scheme("fp8", 128, block_rows=128)


def parse(config: Any) -> Format:
    scheme = scheme_for(config.get("weight_block_size"))
    skipped = config.get("modules_to_not_convert") or config.get("ignored_layers")
    return Format(lambda name: None if is_listed(name, skipped) else scheme, [scheme], read)


def scheme_for(block: Any) -> Scheme:
    rows, columns = map(int, block or (1, 0))
    return Scheme("fp8", columns, scale_dtype=torch.float32, block_rows=rows)


def read(module: Module, scheme: Scheme) -> Codes | None:
    if module.dtype("weight") != torch.float8_e4m3fn:
        return None
    columns = module.columns
    codes = module.read("weight", [torch.float8_e4m3fn], (None, columns), (None, None, columns))
    *stacked, rows = codes.shape[:-1]  # of experts, if they are stored as one tensor
    block = scheme if scheme.group else _USUAL_BLOCK
    down, across = -(-rows // block.block_rows), block.groups(columns)
    by_block = [(*stacked, down, across), (*stacked, down, 1, across, 1)]
    by_row = [(*stacked, *shape) for shape in ((), (1,), (1, 1), (rows,), (rows, 1))]
    leaf = "weight_scale_inv" if module.dtype("weight_scale_inv") else "weight_scale"  # neither is a divisor
    scales = module.read(leaf, [*FLOATS, torch.uint8, torch.float8_e8m0fnu], *by_block, *by_row)
    if scales.dtype == torch.uint8:  # UE8M0, which is only an exponent: 2 ** (byte - 127)
        scales = scales.view(torch.float8_e8m0fnu)
    if tuple(scales.shape) in by_block:
        blocks = torch.arange(rows, device=codes.device) // block.block_rows
        scales, group = scales.float().view(-1, down, across)[:, blocks], block.group
    else:
        scales, group = scales.float().view(*stacked, -1, 1).expand(*stacked, rows, 1), 0
    return Codes("fp8", codes.view(torch.uint8).flatten(0, -2), group, scales.flatten(0, -2))
