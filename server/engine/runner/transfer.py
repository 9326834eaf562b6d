"""Copies between the host and a device that never wait for the device."""

from itertools import cycle
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.interface import Ints

# What every step copies goes through an Inbound or an Outbound, at the cost of one torch call, because each
# call gives up the GIL. At most two steps are in flight, so two pinned buffers take turns.


class Inbound:
    def __init__(self, most_words: int, device: torch.device) -> None:
        lengths = [1 << bits for bits in range((most_words - 1).bit_length() + 1)]
        self.words = torch.zeros(lengths[-1], dtype=torch.int32, device=device)
        hosts = [_host_copy(self.words) for _ in range(2)]
        self._turns = cycle([(h.numpy(), [(self.words[:n], h[:n]) for n in lengths]) for h in hosts])

    def send(self, words: Ints) -> None:
        host, copies = next(self._turns)
        host[: len(words)] = words
        target, source = copies[(len(words) - 1).bit_length()]
        target.copy_(source, non_blocking=True)


class Outbound:
    def __init__(self, source: Tensor) -> None:
        self._source = source
        self._turns = cycle([(host, host.numpy()) for host in (_host_copy(source), _host_copy(source))])

    def fetch(self) -> NDArray[Any]:
        """The result may be read once the device has finished all that was launched up to now."""
        host, values = next(self._turns)
        host.copy_(self._source, non_blocking=True)
        return values


def _host_copy(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)


# What only some steps copy has buffers from torch, which reuses none before its copy has finished.


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(values: Tensor) -> Tensor:
    """The result may be read once the device has finished all that was launched up to now."""
    return values.to("cpu", non_blocking=True, copy=True)
