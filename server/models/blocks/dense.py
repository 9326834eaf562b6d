"""The feed-forward block: two matrices with an activation between them."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.interface import Norm
from ..interface import Batch
from ..linear import Linear
from ..spec import Dense
from ..weights import Weights


@dataclass(frozen=True, slots=True)
class DenseBlock:
    up: Linear
    write: Linear

    @classmethod
    def load(cls, spec: Dense, weights: Weights, layer: int, norm: Norm, prefix: str = "") -> "DenseBlock":
        hidden, halves = len(norm.weight), 2 if spec.gated else 1
        up = weights.linear(
            f"{prefix}up",
            layer,
            (halves * spec.width, hidden),
            [(spec.width, 1)] * halves,
            bias=spec.bias,
            norm=norm,
            activation=spec.activation,
            gated=spec.gated,
        )
        return cls(
            up, weights.linear(f"{prefix}down", layer, (hidden, spec.width), "columns", bias=spec.bias)
        )

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        return self.up(x)
