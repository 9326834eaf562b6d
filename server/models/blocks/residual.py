"""How a block joins the residual stream: it reads the stream, and adds its result in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ...kernels.interface import Norm
from ..interface import Batch
from ..linear import Writer
from ..weights import Weights

Step = Callable[[Tensor, Batch], Tensor]  # from the residual stream to the same, changed in place


class Block(Protocol):
    def read(self, x: Tensor, batch: Batch) -> Tensor:
        """Takes the residual stream [T, hidden], and returns the block's inner values."""

    @property
    def write(self) -> Writer: ...


@dataclass(frozen=True, slots=True)
class Residual:
    read: Callable[[Tensor, Batch], Tensor]
    write: Writer

    @classmethod
    def of(cls, block: Block, weights: Weights, post_norm: Norm | None) -> "Residual":
        """A block that is a `Residual` already has summed its result over the ranks."""
        write = block.write if isinstance(block, Residual) else weights.all_reduced(block.write)
        kernels = weights.kernels
        if post_norm is None:
            return cls(block.read, write)
        return cls(block.read, lambda x, residual=None: kernels.norm(write(x), post_norm, residual))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.write(self.read(x, batch), x)


@dataclass(frozen=True, slots=True)
class Parallel:
    """Blocks that all read the stream before any adds to it."""

    blocks: list[Residual]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        for block, inner in [(block, block.read(x, batch)) for block in self.blocks]:
            x = block.write(inner, x)
        return x
