"""Chooses the dtype to compute in."""

import torch

from ..errors import StartupError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_dtype(name: str, saved: object, overflows_float16: bool, device: torch.device) -> torch.dtype:
    """`name` is the operator's choice or "auto", and `saved` is the dtype in config.json, if any."""
    on_gpu, has_bfloat16 = device.type == "cuda", _has_bfloat16(device)
    if name == "auto":
        if not on_gpu:
            # Only where that loses nothing: float32 holds every other checkpoint exactly.
            return torch.bfloat16 if saved == torch.bfloat16 and has_bfloat16 else torch.float32
        if not overflows_float16 and (saved == torch.float16 or not has_bfloat16):
            return torch.float16
        return torch.bfloat16 if has_bfloat16 else torch.float32
    if name not in _DTYPES:
        raise StartupError(f"--dtype {name} is not one of auto, {', '.join(_DTYPES)}.")
    if name == "float16" and overflows_float16:
        raise StartupError(
            "This model's activations overflow float16. Use --dtype auto, bfloat16 or float32."
        )
    if name == "bfloat16" and on_gpu and not has_bfloat16:
        raise StartupError("This GPU has no bfloat16, which needs compute capability 8.0. Use --dtype auto.")
    return _DTYPES[name]


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware: torch emulates it elsewhere, several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
