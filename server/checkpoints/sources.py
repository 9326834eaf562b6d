"""Where a model's values come from, if not from a checkpoint's reader."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ..models.tensor_names import Stored

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Cut:
    """One rank's part of a tensor. Experts' matrices count as one, each under the last."""

    whole: Shape
    rows: Tensor | None = None  # None is all
    columns: slice = field(default_factory=lambda: slice(None))


@dataclass(frozen=True)
class Wanted:
    stored: Stored
    layer: int
    kind: str  # "weight" or "bias"
    shape: Shape  # after the cut
    cut: Cut | None = None


class Source(Protocol):
    device: torch.device

    def holds(self, stored: Stored) -> bool:
        """Whether a checkpoint has a weight for this part, which is outside the layers."""

    def tensor(self, wanted: Wanted, dtype: torch.dtype) -> Tensor:
        """Contiguous and on the device."""

    def fp8_scales(self, wanted: Wanted) -> Tensor | None:
        """If a matrix is stored in FP8 with one scale for each of its rows, those, in float32."""


class Placeholders:
    """Tensors without memory. A model built from them shows what the real one will take."""

    device = torch.device("meta")

    def __init__(self) -> None:
        self.bytes = 0
        self.values = 0

    def holds(self, stored: Stored) -> bool:
        return False

    def tensor(self, wanted: Wanted, dtype: torch.dtype) -> Tensor:
        self.values += math.prod(wanted.shape)
        self.bytes += math.prod(wanted.shape) * dtype.itemsize
        return torch.empty(wanted.shape, dtype=dtype, device=self.device)

    def fp8_scales(self, wanted: Wanted) -> None:
        return None


class RandomValues:
    """For benchmarks. Seeded, so that every start gives the same model."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def holds(self, stored: Stored) -> bool:
        return False

    def tensor(self, wanted: Wanted, dtype: torch.dtype) -> Tensor:
        values = torch.empty(wanted.shape, dtype=dtype, device=self.device)
        is_norm = wanted.kind == "weight" and len(wanted.shape) == 1
        return values.fill_(1) if is_norm else values.normal_(0, 0.02, generator=self._generator)

    def fp8_scales(self, wanted: Wanted) -> None:
        return None
