"""The published ways of storing a model in FP8: E4M3 weights, each with a tensor of scales to multiply by."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import StartupError

SCALE_SUFFIXES = ("_scale", "_scale_inv")  # after a weight's name; despite the name, both are multiplied by
# Calibration for activations and the cache. Ours are scaled as they come, and the cache not at all.
UNUSED = r"\.(input|output|activation|q|k|v|kv|prob)_scale(_ub)?$"


@dataclass(frozen=True)
class Fp8Format:
    block: tuple[int, ...] = (128, 128)  # rows and columns that share a scale, where it is not one or all

    def spread(self, name: str, scales: Tensor, shape: torch.Size) -> "Scales":
        """A weight [N, K] has one scale, one for each row, or one for each block."""
        table = _values(name, scales.reshape(-1, 1) if scales.ndim < 2 else scales)
        steps = [
            size if count == 1 else 1 if count == size else step
            for size, count, step in zip(shape, table.shape, self.block, strict=False)
        ]
        if len(shape) != 2 or list(table.shape) != [
            -(-size // n) for size, n in zip(shape, steps, strict=True)
        ]:
            raise StartupError(
                f"{name} is {list(shape)}, and its scales are {list(scales.shape)}: neither one, nor one for "
                f"each row, nor one for each block of {list(self.block)}. Use an unquantized checkpoint."
            )
        return Scales(table[torch.arange(shape[0]) // steps[0]], torch.arange(shape[1]) // steps[1])


@dataclass(frozen=True)
class Scales:
    by_row: Tensor  # [N, blocks]
    blocks: Tensor  # [K]: each column's block


def _values(name: str, scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:  # UE8M0, which is only an exponent: 2 ** (byte - 127)
        return scales.view(torch.float8_e8m0fnu).float()
    if not scales.is_floating_point():
        raise StartupError(f"The scales of {name} are {scales.dtype}. Use an unquantized checkpoint.")
    return scales.float()


def fp8_format(source: str, settings: dict[str, Any]) -> Fp8Format | None:
    """From config.json. None if the model is not quantized; any other quantization is refused."""
    config = settings.get("quantization_config") or settings.get("quantization")
    if not config and not settings.get("quantization_bit"):
        return None
    method = config.get("quant_method") if isinstance(config, dict) else None
    try:
        if method and (found := _read(method, config)):
            return found
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"The quantization_config of {source} is not valid: {error!r}") from error
    raise StartupError(
        f"{source} is quantized{f' with {method}' if method else ''}, in a way that is not supported. "
        "Use the model's float32, bfloat16 or float16 checkpoint, perhaps with --quantize, or its FP8 one "
        "(fp8, fbgemm_fp8, compressed-tensors or modelopt)."
    )


def _read(method: str, config: Any) -> Fp8Format | None:
    if method in ("fp8", "fbgemm_fp8") or (method == "modelopt" and re.match("FP8", config["quant_algo"])):
        return _with_block(config.get("weight_block_size"))
    if method == "compressed-tensors" and not config.get("transform_config"):  # which would rotate the inputs
        schemes = [group["weights"] for group in config["config_groups"].values()]
        if schemes and all((scheme["type"], scheme["num_bits"]) == ("float", 8) for scheme in schemes):
            return _with_block(schemes[0].get("block_structure"))
    return None


def _with_block(block: Any) -> Fp8Format:
    if not block:
        return Fp8Format()
    rows, columns = map(int, block)
    if min(rows, columns) < 1:
        raise ValueError(f"blocks of {block}")
    return Fp8Format((rows, columns))
