"""Hands a model its parts by name and shape, wherever their values come from."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.interface import Activation, Kernels, Norm
from ..kernels.quantized import Matrix
from ..models.linear import Linear, Writer
from ..models.lora import AdaptedLinear
from ..models.spec import Spec
from ..models.tensor_names import TensorNames
from ..models.weights import PerToken, Split
from .adapters import AdapterBank
from .sources import Cut, Shape, Source, Wanted


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    tensor_names: TensorNames
    kernels: Kernels
    dtype: torch.dtype
    quantize: torch.dtype | None = None  # what --quantize turns the layers' matrices into
    adapters: AdapterBank | None = None


class LoadedWeights:
    """The `Weights` of a model on one rank. sharding.py has those of several."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self.kernels = recipe.kernels
        self.device = source.device
        self.dtype = recipe.dtype
        self._source = source
        self._spec = recipe.spec
        self._tensor_names = recipe.tensor_names
        self._quantize = recipe.quantize
        self._adapters = None if self.device.type == "meta" else recipe.adapters

    def tensor(
        self, part: str, layer: int, shape: Shape, split: Split = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        wanted = self._wanted(part, layer, "weight", shape, split)
        return self._source.tensor(wanted, torch.float32 if wanted.stored.offset else dtype or self.dtype)

    def bias(
        self, part: str, layer: int, width: int, split: Split = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self._source.tensor(self._wanted(part, layer, "bias", (width,), split), dtype or self.dtype)

    def matrix(self, part: str, layer: int, shape: Shape, split: Split = None) -> Matrix:
        wanted = self._wanted(part, layer, "weight", shape, split)
        return self._source.matrix(wanted, self.dtype, self._quantize)

    def cache_scales(self, part: str, layer: int) -> Tensor | None:
        return self._source.cache_scales(self._tensor_names.stored(part), layer)

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        """Arithmetic on placeholders would import torch's compiler."""
        return torch.empty(0, device=self.device) if self.device.type == "meta" else make()

    def norm(self, part: str, layer: int = 0, *, centered: bool = False, width: int = 0) -> Norm:
        shape = (width or self._spec.hidden_size,)
        bias = self.bias(part, layer, shape[0], None) if centered else None
        return Norm(self.tensor(part, layer, shape), self._spec.norm_eps, bias, centered)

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
    ) -> Linear:
        biases = self.bias(part, layer, shape[0], split) if bias else None
        matrix = self.matrix(part, layer, shape, split)
        weight = self.kernels.prepare(matrix) if isinstance(matrix, Tensor) else matrix
        fields = (self.kernels, weight, biases, norm, activation, gated)
        if self._adapters is None:
            return Linear(*fields)
        wanted = self._wanted(part, layer, "weight", shape, split)
        if not (heights := self._heights(wanted, shape[0], split)):
            return Linear(*fields)
        lora = self._adapters.add(wanted, heights, self.dtype, self.device)
        return AdaptedLinear(*fields, lora=lora, selection=self._adapters.selection)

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

    def share(self, units: int) -> int:
        return units

    def own_part(self, values: Tensor) -> Tensor:
        return values.to(self.device)

    def all_reduced(self, write: Writer) -> Writer:
        return write

    def from_leader(self, load: Callable[[], PerToken], width: int) -> PerToken:
        return load()

    def _heights(self, wanted: Wanted, rows: int, split: Split) -> list[int] | None:
        """Of a matrix's modules. With random weights, its runs stand for them if they are as many."""
        runs = [units * size for units, size in split] if split and not isinstance(split, str) else []
        guess = [rows] if len(wanted.stored.modules) == 1 else runs
        heights = self._source.heights(wanted) or guess
        return heights if len(heights) == len(wanted.stored.modules) else None

    def _cut(self, shape: Shape, split: Split) -> tuple[Shape, Cut | None]:
        """The shape of this rank's share, and where that lies in the whole."""
        return shape, None

    def _wanted(self, part: str, layer: int, kind: str, shape: Shape, split: Split) -> Wanted:
        return Wanted(self._tensor_names.stored(part), layer, kind, *self._cut(shape, split))
