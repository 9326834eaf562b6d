"""Hands a model its parts by name and shape, wherever their values come from."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.interface import Activation, Kernels, Norm
from .layout import Layout, Stored
from .linear import Linear
from .spec import Spec

Shape = tuple[int, ...]


class Source(Protocol):
    device: torch.device

    def holds(self, stored: Stored) -> bool:
        """Whether a checkpoint has a weight for this part, which is outside the layers."""

    def tensor(self, stored: Stored, layer: int, kind: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        """A part's "weight" or "bias", contiguous and on the device."""


class Placeholders:
    """Tensors without memory. A model built from them shows what the real one will take."""

    device = torch.device("meta")

    def __init__(self) -> None:
        self.bytes = 0

    def holds(self, stored: Stored) -> bool:
        return False

    def tensor(self, stored: Stored, layer: int, kind: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        self.bytes += math.prod(shape) * dtype.itemsize
        return torch.empty(shape, dtype=dtype, device=self.device)


class RandomValues:
    """For benchmarks. Seeded, so that every start gives the same model."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def holds(self, stored: Stored) -> bool:
        return False

    def tensor(self, stored: Stored, layer: int, kind: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=self.device)
        is_norm = kind == "weight" and len(shape) == 1
        return values.fill_(1) if is_norm else values.normal_(0, 0.02, generator=self._generator)


class Weights:
    def __init__(
        self, source: Source, spec: Spec, layout: Layout, kernels: Kernels, dtype: torch.dtype
    ) -> None:
        self.kernels = kernels
        self.device = source.device
        self.dtype = dtype
        self._source = source
        self._spec = spec
        self._layout = layout

    def tensor(self, part: str, layer: int, shape: Shape, kind: str = "weight") -> Tensor:
        stored = self._layout.stored(part)
        return self._source.tensor(stored, layer, kind, shape, torch.float32 if stored.offset else self.dtype)

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        """A table that no checkpoint holds. Arithmetic on placeholders would import torch's compiler."""
        return torch.empty(0, device=self.device) if self.device.type == "meta" else make()

    def norm(self, part: str, layer: int = 0, *, centered: bool = False, width: int = 0) -> Norm:
        shape = (width or self._spec.hidden_size,)
        bias = self.tensor(part, layer, shape, "bias") if centered else None
        return Norm(self.tensor(part, layer, shape), self._spec.norm_eps, bias, centered)

    def linear(
        self,
        part: str,
        layer: int,
        shape: tuple[int, int],
        *,
        bias: bool = False,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Linear:
        biases = self.tensor(part, layer, shape[:1], "bias") if bias else None
        weight = self.kernels.prepare(self.tensor(part, layer, shape))
        return Linear(self.kernels, weight, biases, norm, activation, gated)

    def embedding_and_head(self, norm: Norm) -> tuple[Tensor, Linear]:
        """A tied matrix may be stored under either name or both. If two are stored and differ, both count."""
        parts = ["embedding", "head"]
        if self._spec.tied_head:
            parts = [part for part in parts if self._source.holds(self._layout.stored(part))] or parts[:1]
        matrices = [self.tensor(part, 0, (self._spec.vocab_size, self._spec.hidden_size)) for part in parts]
        if self._spec.tied_head and len(matrices) == 2 and torch.equal(*matrices):
            matrices.pop()
        return matrices[0], Linear(self.kernels, self.kernels.prepare(matrices[-1]), norm=norm)
