"""Triton kernels and their torch twins. They know no model and no request."""

import torch

from . import twins
from .interface import Kernels


def for_device(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return twins
    from . import gpu  # Triton exists only on Linux

    return gpu
