"""Kernels in Triton for GPUs and in C for CPUs, and their torch twins. They know no model and no request."""

import torch

from . import cpu
from .interface import Kernels


def for_device(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return cpu
    from . import gpu  # Triton exists only on Linux

    return gpu
