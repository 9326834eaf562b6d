"""Multiplies the residual stream by a learned number."""

from dataclasses import dataclass

from torch import Tensor

from ..interface import Batch
from ..spec import Rescale
from ..weights import Weights


@dataclass(frozen=True, slots=True)
class RescaleBlock:
    scale: Tensor  # [1]

    @classmethod
    def load(cls, spec: Rescale, weights: Weights, layer: int, hidden: int) -> "RescaleBlock":
        return cls(weights.tensor("layer_scale", layer, (1,)))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return x.mul_(self.scale)
