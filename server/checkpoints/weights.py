"""Hands a model its parts by name and shape, wherever their values come from."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.interface import Activation, Kernels, Norm
from ..kernels.quantized import Matrix
from ..models.linear import Linear, Writer
from ..models.spec import Spec
from ..models.tensor_names import TensorNames
from . import quantization
from .sources import Cut, Shape, Source, Wanted


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    tensor_names: TensorNames
    kernels: Kernels
    dtype: torch.dtype
    quantize: torch.dtype | None = None  # the dtype of the layers' matrices, if it has eight bits


class LoadedWeights:
    """`by_head`, `summed` and `_cut` are where sharding.py steps in."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self.kernels = recipe.kernels
        self.device = source.device
        self.dtype = recipe.dtype
        self._source = source
        self._spec = recipe.spec
        self._tensor_names = recipe.tensor_names
        self._quantize = recipe.quantize

    def tensor(self, part: str, layer: int, shape: Shape, kind: str = "weight") -> Tensor:
        wanted = self._wanted(part, layer, shape, kind)
        return self._source.tensor(wanted, torch.float32 if wanted.stored.offset else self.dtype)

    def matrix(self, part: str, layer: int, shape: Shape) -> Matrix:
        if self._quantize is None:
            return self.tensor(part, layer, shape)
        wanted = self._wanted(part, layer, shape, "weight")
        return quantization.load(self._source, wanted, self.dtype, self._quantize)

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        """Arithmetic on placeholders would import torch's compiler."""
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
        matrix = self.matrix(part, layer, shape)
        weight = self.kernels.prepare(matrix) if isinstance(matrix, Tensor) else matrix
        return Linear(self.kernels, weight, biases, norm, activation, gated)

    def embedding_and_head(self, norm: Norm) -> tuple[Tensor, Linear]:
        """A tied matrix may be stored under either name or both. If two are stored and differ, both count."""
        parts = ["embedding", "head"]
        if self._spec.tied_head:
            parts = [part for part in parts if self._source.holds(self._tensor_names.stored(part))] or parts[
                :1
            ]
        matrices = [self.tensor(part, 0, (self._spec.vocab_size, self._spec.hidden_size)) for part in parts]
        if self._spec.tied_head and len(matrices) == 2 and torch.equal(*matrices):
            matrices.pop()
        return matrices[0], Linear(self.kernels, self.kernels.prepare(matrices[-1]), norm=norm)

    def by_head(self, make: Callable[[int], Tensor]) -> Tensor:
        return make(self._spec.heads.query).to(self.device)

    def summed(self, write: Writer) -> Writer:
        return write

    def _cut(self, part: str, layer: int, shape: Shape) -> Cut | None:
        return None

    def _wanted(self, part: str, layer: int, shape: Shape, kind: str) -> Wanted:
        return Wanted(self._tensor_names.stored(part), layer, kind, shape, self._cut(part, layer, shape))
