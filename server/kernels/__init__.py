"""Kernels in Triton for GPUs and in C for CPUs, and their torch references. They know no model."""

import torch

from . import cpu
from .interface import Kernels


def for_device(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return cpu
    from . import gpu  # Triton exists only on Linux

    return gpu
