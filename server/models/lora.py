"""A matrix to which each token may add the low-rank term of its own LoRA adapter."""

from dataclasses import dataclass

from torch import Tensor

from ..kernels.interface import Lora
from .linear import Linear


@dataclass
class Selection:
    """Which token has which adapter, as `pack_adapters` says it. None outside a pass that has adapters."""

    packed: Tensor | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class AdaptedLinear(Linear):
    lora: Lora
    selection: Selection

    def __call__(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if self.selection.packed is None:
            return Linear.__call__(self, x, residual, out)
        x = x if self.norm is None else self.kernels.norm(x, self.norm)
        y = self.kernels.linear(x, self.weight, self.bias, residual=residual, out=out)
        return self.kernels.add_lora(x, y, self.lora, self.selection.packed, self.activation, self.gated)
