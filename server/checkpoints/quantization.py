"""Turns the layers' matrices into eight bits as they load. The embedding, head and routers stay wide."""

import logging

import torch

from ..errors import StartupError
from ..kernels.quantized import FP8, Quantized
from .sources import Source, Wanted

log = logging.getLogger(__name__)


def choose(name: str | None, saved_in_fp8: bool, device: torch.device) -> torch.dtype | None:
    """`name` is the operator's choice, if any."""
    if name == "int8":
        return torch.int8
    if name == "fp8":
        require_fp8("--quantize fp8", device, "Use --quantize int8.")
        if device.type == "cpu":
            log.warning("A CPU emulates FP8, which is slow. --quantize int8 is the one for speed")
        return FP8
    return FP8 if saved_in_fp8 and _has_fp8(device) else None


def require_fp8(flag: str, device: torch.device, remedy: str) -> None:
    if device.type == "cuda" and not _has_fp8(device):
        raise StartupError(
            f"{flag} needs compute capability 8.9 (L4, RTX 40, H100) or later, and "
            f"{torch.cuda.get_device_name(device)} has less. {remedy}"
        )


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def load(source: Source, wanted: Wanted, wide: torch.dtype, narrow: torch.dtype) -> Quantized:
    if source.device.type == "meta":
        values = source.tensor(wanted, narrow)
        return Quantized(values, values.new_empty(wanted.shape[:-1], dtype=torch.float32))
    # With its own scales, a checkpoint's FP8 values come back as they were, and are not rounded twice.
    matrix = source.tensor(wanted, wide)
    return Quantized.of(matrix, narrow, source.fp8_scales(wanted) if narrow == FP8 else None)
