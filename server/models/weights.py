"""How a model asks for its parts: by name and shape, wherever their values come from."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.interface import Activation, Kernels, Norm
from ..kernels.quantized import Matrix
from .linear import Linear, Writer

Shape = tuple[int, ...]


class Weights(Protocol):
    """What it returns is on the device, and already quantized and cut to this rank's share."""

    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    def tensor(self, part: str, layer: int, shape: Shape, kind: str = "weight") -> Tensor: ...

    def matrix(self, part: str, layer: int, shape: Shape) -> Matrix:
        """One that may be quantized."""

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        """A table that no checkpoint holds."""

    def norm(self, part: str, layer: int = 0, *, centered: bool = False, width: int = 0) -> Norm: ...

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
    ) -> Linear: ...

    def embedding_and_head(self, norm: Norm) -> tuple[Tensor, Linear]: ...

    def by_head(self, make: Callable[[int], Tensor]) -> Tensor:
        """`make` gives a value for each of so many query heads."""

    def summed(self, write: Writer) -> Writer:
        """Under tensor parallelism, this adds the all-reduce."""
