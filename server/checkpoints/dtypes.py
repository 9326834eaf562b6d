"""Chooses the dtype to compute in."""

import torch

from ..errors import StartupError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_dtype(name: str, saved: object, overflows_float16: bool, device: torch.device) -> torch.dtype:
    """`name` is the operator's choice or "auto", and `saved` is the dtype in config.json, if any."""
    if name == "auto":
        if device.type == "cuda":  # every GPU that the kernels run on has bfloat16
            return torch.float16 if saved == torch.float16 and not overflows_float16 else torch.bfloat16
        # Only where that loses nothing: float32 holds every other checkpoint exactly.
        return torch.bfloat16 if saved == torch.bfloat16 and _cpu_has_bfloat16() else torch.float32
    if name not in _DTYPES:
        raise StartupError(f"--dtype {name} is not one of auto, {', '.join(_DTYPES)}.")
    if name == "float16" and overflows_float16:
        raise StartupError(
            "This model's activations overflow float16. Use --dtype auto, bfloat16 or float32."
        )
    return _DTYPES[name]


def _cpu_has_bfloat16() -> bool:
    """In hardware: torch emulates it elsewhere, several times slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
