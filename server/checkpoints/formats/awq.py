"""AutoAWQ's GEMM format: 4-bit integers with zeros, packed along the outputs in an order of its own."""

from typing import Any

import torch
from torch import Tensor

from .format import FLOATS, Codes, Format, Module, Scheme, Unsupported, split_words

_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs is


def parse(config: Any) -> Format:
    bits, version = (
        config.get("bits", 4),
        str(config.get("version") or config.get("format") or "gemm").lower(),
    )
    if bits != 4 or version != "gemm" or config.get("backend") == "llm-awq":
        raise Unsupported(f"awq in {bits} bits, packed for {version} by {config.get('backend', 'autoawq')}")
    scheme = Scheme("int4", max(0, config.get("group_size", 128)), zeros=True)
    skipped = config.get("modules_to_not_convert") or ()
    return Format(lambda name: None if any(part in name for part in skipped) else scheme, [scheme], _read)


def _read(module: Module, scheme: Scheme) -> Codes | None:
    if module.dtype("qweight") is None:
        return None
    words = module.read("qweight", [torch.int32], (module.columns, None))
    groups, width = scheme.groups(module.columns), words.shape[1]
    scales = module.read("scales", FLOATS, (groups, 8 * width))
    zeros = module.read("qzeros", [torch.int32], (groups, width))
    return Codes("int4", _by_output(words), scheme.group, scales.T, _by_output(zeros))


def _by_output(words: Tensor) -> Tensor:
    return split_words(words, 4).view(len(words), -1, 8)[..., _FIELDS].flatten(1).T
