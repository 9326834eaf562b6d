"""compressed-tensors, which llm-compressor writes: packed integers, NVFP4, MXFP4 and FP8, in any mixture."""

import re
from typing import Any

import torch
from torch import Tensor

from . import fp8, mxfp4
from .format import FLOATS, Codes, Format, Module, Scheme, Unsupported, integer_coding, split_words

_NAME = "compressed-tensors"


def parse(config: Any) -> Format:
    if config.get("transform_config"):
        raise Unsupported(f"{_NAME}' transforms, which rotate the inputs")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"{_NAME}' {sparsity}")
    groups = config.get("config_groups") or {} if config.get("kv_cache_scheme") else config["config_groups"]
    targets = {
        target: _scheme(group["weights"], group.get("format") or config.get("format"))
        for group in groups.values()
        if group["weights"]
        for target in group["targets"]
    }
    ignored = config.get("ignore") or []
    try:
        patterns = {entry: re.compile(entry[3:]) for entry in (*targets, *ignored) if entry.startswith("re:")}
    except re.error as error:
        raise ValueError(f"the pattern {error.pattern!r}") from error

    def matches(entry: str, name: str) -> bool:
        return bool(patterns[entry].match(name)) if entry in patterns else entry == name

    def scheme_by_name(name: str) -> Scheme | None:
        if any(matches(entry, name) for entry in ignored):
            return None
        own = (scheme for target, scheme in targets.items() if matches(target, name))
        return targets.get(name) or next(own, targets.get("Linear"))

    return Format(scheme_by_name, list(dict.fromkeys(targets.values())), _read)


def _scheme(weights: Any, packing: str | None) -> Scheme:
    kind, bits, group = (
        weights.get("type", "int"),
        weights["num_bits"],
        max(0, weights.get("group_size") or 0),
    )
    symmetric = weights.get("symmetric", True)
    if (
        kind == "int"
        and packing in ("pack-quantized", "mixed-precision")
        and not weights.get("block_structure")
    ):
        return Scheme(integer_coding(_NAME, bits), group, zeros=not symmetric)
    if (kind, bits, symmetric) == ("float", 8, True):
        return fp8.scheme_for(weights.get("block_structure") or (1, group))
    if (kind, bits, symmetric) == ("float", 4, True) and group in (16, 32):
        return (
            Scheme("fp4", 16, scale_dtype=torch.bfloat16, global_scale=True) if group == 16 else mxfp4.SCHEME
        )
    raise Unsupported(f"{_NAME}' {bits}-bit {kind} weights in the format {packing}, with groups of {group}")


def _read(module: Module, scheme: Scheme) -> Codes | None:
    if scheme.coding == "fp8":
        return fp8.read(module, scheme)
    if module.dtype("weight_packed") is None:
        return None
    return _read_fp4(module, scheme) if scheme.coding == "fp4" else _read_integers(module, scheme)


def _read_integers(module: Module, scheme: Scheme) -> Codes:
    """Codes and zeros are both signed numbers plus half their range, so their differences are right."""
    columns, per_word = module.columns, 32 // scheme.bits
    words = module.read("weight_packed", [torch.int32], (None, -(-columns // per_word)))
    rows, groups = len(words), scheme.groups(columns)
    for_all = [] if scheme.group else [(1,)]
    scales = module.read("weight_scale", FLOATS, (rows, groups), *for_all).expand(rows, groups)
    if module.dtype("weight_shape"):
        module.read("weight_shape", [torch.int64, torch.int32], (2,))
    zeros = _read_zeros(module, scheme, rows) if scheme.zeros else None
    index = module.group_index("weight_g_idx", scheme)
    codes = split_words(words, scheme.bits)[:, :columns]
    return Codes(scheme.coding, codes, scheme.group, scales, zeros, None, index)


def _read_zeros(module: Module, scheme: Scheme, rows: int) -> Tensor:
    groups = scheme.groups(module.columns)
    if module.dtype("weight_zero_point") == torch.int8:  # a whole tensor's, and those of early versions
        signed = module.read("weight_zero_point", [torch.int8], (rows, groups), (1,))
        return (signed.int() + (1 << (scheme.bits - 1))).byte().expand(rows, groups)
    words = module.read("weight_zero_point", [torch.int32], (-(-rows * scheme.bits // 32), groups))
    return split_words(words.T, scheme.bits)[:, :rows].T


def _read_fp4(module: Module, scheme: Scheme) -> Codes:
    octets = module.read("weight_packed", [torch.uint8], (None, module.columns // 2))
    codes, shape = split_words(octets, 4), (len(octets), scheme.groups(module.columns))
    if scheme == mxfp4.SCHEME:
        exponents = module.read("weight_scale", [torch.uint8, torch.float8_e8m0fnu], shape)
        return Codes("fp4", codes, scheme.group, exponents.view(torch.float8_e8m0fnu))
    scales = module.read("weight_scale", [torch.float8_e4m3fn], shape)
    divisor = module.read("weight_global_scale", FLOATS, (), (1,))  # the inverse of ModelOpt's
    return Codes("fp4", codes, scheme.group, scales, global_scale=1 / divisor.float())
