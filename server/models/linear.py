"""The one place where a model multiplies by a matrix."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..kernels.interface import Activation, Kernels, Norm
from ..kernels.quantized import Matrix


class Writer(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Turns a block's inner values into its result, which it adds to `residual` in place if given one."""


@dataclass(frozen=True, slots=True)
class Linear:
    """A matrix, with the norm before it and the activation after it that its kernel takes in."""

    kernels: Kernels
    weight: Matrix  # [out, in]
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    gated: bool = False

    def __call__(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self.kernels.linear(
            x,
            self.weight,
            self.bias,
            norm=self.norm,
            activation=self.activation,
            gated=self.gated,
            residual=residual,
            out=out,
        )
