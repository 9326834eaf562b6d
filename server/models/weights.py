"""How a model asks for its parts: by name and shape, wherever their values come from."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from ..kernels.interface import Activation, Kernels, Norm
from ..kernels.quantized import Matrix
from .interface import Batch
from .linear import Linear, Writer

Shape = tuple[int, ...]
# How tensor-parallel ranks share a part out. None gives each all of it. "columns" is for a block's last
# matrix, whose results are summed. Otherwise its rows are runs of (units, rows in a unit), such as query
# heads and then key heads, and each rank takes its share of the units of every run.
Split = Sequence[tuple[int, int]] | Literal["columns"] | None
PerToken = Callable[[Tensor, Batch], Tensor]  # from the residual stream to [T, some width]


class Weights(Protocol):
    """Shapes are those of whole parts. What it returns is on the device, quantized, and this rank's share."""

    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    def tensor(
        self, part: str, layer: int, shape: Shape, split: Split = None, dtype: torch.dtype | None = None
    ) -> Tensor: ...

    def bias(
        self, part: str, layer: int, width: int, split: Split = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """With "columns", only the first rank's is not zero."""

    def matrix(self, part: str, layer: int, shape: Shape, split: Split = None) -> Matrix:
        """One that may be quantized."""

    def cache_scales(self, part: str, layer: int) -> Tensor | None:
        """[2] float32: what a checkpoint's maker chose to divide this part's keys and values by, in FP8."""

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        """A table that no checkpoint holds."""

    def norm(self, part: str, layer: int = 0, *, centered: bool = False, width: int = 0) -> Norm: ...

    def linear(
        self,
        part: str,
        layer: int,
        shape: tuple[int, int],
        split: Split = None,
        *,
        bias: bool = False,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Linear: ...

    def embedding_and_head(self, norm: Norm) -> tuple[Tensor, Linear]: ...

    def share(self, units: int) -> int:
        """How many of so many heads this rank has. With too few, neighbouring ranks have copies of one."""

    def own_part(self, values: Tensor) -> Tensor:
        """Of one value for each query head."""

    def all_reduced(self, write: Writer) -> Writer:
        """Sums a block's result over the ranks."""

    def from_leader(self, load: Callable[[], PerToken], width: int) -> PerToken:
        """For what needs the tokens' ids. Only the leader has those, so it alone loads and computes this."""
