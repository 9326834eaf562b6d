"""`--quantize`, which rounds the layers' matrices to eight bits, and FP8 on cards that have it."""

import logging

import torch
from torch import Tensor

from ..errors import StartupError
from ..kernels.grouped import BITS, Grouped, unpack
from ..kernels.quantized import FP8, Joined, Matrix, Quantized

log = logging.getLogger(__name__)


def choose(name: str | None, device: torch.device) -> torch.dtype | None:
    """`name` is the operator's choice, if any."""
    if name == "fp8":
        require_fp8("--quantize fp8", device, "Use --quantize int8.")
        if device.type == "cpu":
            log.warning("A CPU emulates FP8, which is slow. --quantize int8 is the one for speed")
        return FP8
    return torch.int8 if name == "int8" else None


def require_fp8(flag: str, device: torch.device, remedy: str) -> None:
    if device.type == "cuda" and not has_fp8(device):
        raise StartupError(
            f"{flag} needs compute capability 8.9 (L4, RTX 40, H100) or later, and "
            f"{torch.cuda.get_device_name(device)} has less. {remedy}"
        )


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def narrowed(matrix: Matrix, narrow: torch.dtype | None) -> Matrix:
    """Without `narrow`, no value changes. With it, integers and 4-bit floats still stay as they are."""
    if isinstance(matrix, Joined):
        return Joined(tuple(narrowed(part, narrow) for part in matrix.parts))
    if isinstance(matrix, Grouped) and matrix.coding == "fp8":
        if matrix.scales is None and (narrow == FP8 or has_fp8(matrix.codes.device)):
            assert matrix.row_scales is not None
            values = unpack(matrix.codes, BITS["fp8"])[..., : matrix.columns].contiguous()
            return Quantized(values.view(FP8), matrix.row_scales)
        if narrow == FP8:
            matrix = matrix.widened()
    if narrow is None or not isinstance(matrix, Tensor):
        return matrix
    return Quantized.of(matrix) if narrow == FP8 else Grouped.in_int8(matrix)
