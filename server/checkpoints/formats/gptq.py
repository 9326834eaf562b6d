"""GPTQ, from AutoGPTQ and GPTQModel: integers packed along the inputs, perhaps in act-order."""

import re
from functools import partial
from typing import Any

import torch

from .format import FLOATS, Codes, Format, Module, Scheme, Unsupported, integer_coding, is_listed, split_words


def parse(config: Any) -> Format:
    version = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    version = "marlin" if config.get("is_marlin_format") else version
    if version not in ("gptq", "gptq_v2") or config.get("pack_dtype", "int32") != "int32":
        raise Unsupported(f"gptq in the format {version}, packed in {config.get('pack_dtype', 'int32')}")
    usual = _scheme(config)
    # GPTQModel's overrides by pattern. The first that matches decides, and "-:" leaves a module alone.
    overrides = {
        pattern.removeprefix("-:").removeprefix("+:"): None if pattern[:2] == "-:" else _scheme(config | own)
        for pattern, own in (config.get("dynamic") or {}).items()
    }
    try:
        patterns = {re.compile(pattern): scheme for pattern, scheme in overrides.items()}
    except re.error as error:
        raise ValueError(f"dynamic has the pattern {error.pattern!r}") from error

    def scheme_by_name(name: str) -> Scheme | None:
        if is_listed(name, config.get("modules_to_not_convert")):
            return None
        return next((scheme for pattern, scheme in patterns.items() if pattern.match(name)), usual)

    schemes = [usual, *filter(None, overrides.values())]
    return Format(scheme_by_name, schemes, partial(_read, zeros_less_one=version == "gptq"))


def _scheme(config: Any) -> Scheme:
    coding = integer_coding("gptq", config["bits"])
    return Scheme(coding, max(0, config.get("group_size", 128)), zeros=not config.get("sym", True))


def _read(module: Module, scheme: Scheme, zeros_less_one: bool) -> Codes | None:
    if module.dtype("qweight") is None:
        return None
    columns, per_word = module.columns, 32 // scheme.bits
    words = module.read("qweight", [torch.int32], (-(-columns // per_word), None))
    groups, rows = scheme.groups(columns), words.shape[1]
    scales = module.read("scales", FLOATS, (groups, rows))
    packed_zeros = module.read("qzeros", [torch.int32], (groups, -(-rows // per_word)))
    if zeros_less_one:  # GPTQModel subtracts from whole words, so a zero of 0 has borrowed from the next
        packed_zeros = packed_zeros + (0x11111111 if scheme.bits == 4 else 0x01010101)
    zeros = split_words(packed_zeros, scheme.bits)[:, :rows].T
    needs_zeros = scheme.zeros or bool((zeros != 1 << (scheme.bits - 1)).any())
    index = module.group_index("g_idx", scheme)
    codes = split_words(words.T, scheme.bits)[:, :columns]
    return Codes(scheme.coding, codes, scheme.group, scales.T, zeros if needs_zeros else None, None, index)
