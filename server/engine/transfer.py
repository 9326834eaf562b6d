"""Copies between the host and a device that never wait for the device.

torch's pinned allocator does not hand a buffer out again before the copy that uses it has finished.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def stage(values: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return stage(values, device).to(device, non_blocking=True)


def download(values: Tensor) -> Tensor:
    """The result may be read once the device has finished all that was launched before this call."""
    return values.to("cpu", non_blocking=True, copy=True)
