"""Where a model's values come from, if not from a checkpoint's reader."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.grouped import LEAST_GROUP, PADDING, WHOLE_ROW, Grouped, code_values, middle
from ..kernels.quantized import FP8, Matrix
from ..models.tensor_names import Stored
from .formats.format import Format, Scheme
from .quantization import narrowed

Shape = tuple[int, ...]
_SPREAD = 0.02  # of random weights, on which the power that a GPU draws depends


@dataclass(frozen=True)
class Cut:
    """One rank's part of a tensor. Experts' matrices count as one, each under the last."""

    whole: Shape
    rows: Tensor | None = None  # None is all
    columns: slice = field(default_factory=lambda: slice(None))


@dataclass(frozen=True)
class Wanted:
    stored: Stored
    layer: int
    kind: str  # "weight" or "bias"
    shape: Shape  # after the cut
    cut: Cut | None = None


class Source(Protocol):
    device: torch.device

    def holds(self, stored: Stored) -> bool:
        """Whether a checkpoint has a weight for this part, which is outside the layers."""

    def tensor(self, wanted: Wanted, dtype: torch.dtype) -> Tensor:
        """Contiguous and on the device."""

    def matrix(self, wanted: Wanted, dtype: torch.dtype, narrow: torch.dtype | None) -> Matrix:
        """As it was published, or as `--quantize` narrows it. What stays wide is in `dtype`."""

    def heights(self, wanted: Wanted) -> list[int] | None:
        """The rows of each module of a matrix that it has given, if a checkpoint says."""

    def cache_scales(self, stored: Stored, layer: int) -> Tensor | None:
        """For the keys and values that this part makes, if a checkpoint has them."""


class Placeholders:
    """Tensors without memory. A model built from them shows what the real one will take."""

    device = torch.device("meta")

    def __init__(self, format: Format | None) -> None:
        self.bytes = 0
        self.values = 0
        self.codings: set[str] = set()
        self._format = format

    def holds(self, stored: Stored) -> bool:
        return False

    def tensor(self, wanted: Wanted, dtype: torch.dtype) -> Tensor:
        self.values += math.prod(wanted.shape)
        self.bytes += math.prod(wanted.shape) * dtype.itemsize
        return torch.empty(wanted.shape, dtype=dtype, device=self.device)

    def matrix(self, wanted: Wanted, dtype: torch.dtype, narrow: torch.dtype | None) -> Matrix:
        scheme = _expected_scheme(self._format, wanted)
        if scheme is None and narrow is not None:
            scheme = Scheme("fp8" if narrow == FP8 else "int8")
        if scheme is None:
            return self.tensor(wanted, dtype)
        matrix = _empty(scheme, wanted.shape, dtype, self.device)
        self.values += math.prod(wanted.shape)
        self.bytes += sum(tensor.nbytes for tensor in matrix.tensors.values())
        self.codings.add(scheme.coding)
        return matrix

    def heights(self, wanted: Wanted) -> None:
        return None

    def cache_scales(self, stored: Stored, layer: int) -> None:
        return None


class RandomValues:
    """For benchmarks. Seeded, so that every start gives the same model."""

    def __init__(self, device: torch.device, format: Format | None) -> None:
        self.device = device
        self._format = format
        self._generator = torch.Generator(device).manual_seed(0)

    def holds(self, stored: Stored) -> bool:
        return False

    def tensor(self, wanted: Wanted, dtype: torch.dtype) -> Tensor:
        values = torch.empty(wanted.shape, dtype=dtype, device=self.device)
        is_norm = wanted.kind == "weight" and len(wanted.shape) == 1
        return values.fill_(1) if is_norm else values.normal_(0, _SPREAD, generator=self._generator)

    def matrix(self, wanted: Wanted, dtype: torch.dtype, narrow: torch.dtype | None) -> Matrix:
        if (scheme := _expected_scheme(self._format, wanted)) is None:
            return narrowed(self.tensor(wanted, dtype), narrow)
        matrix = _empty(scheme, wanted.shape, dtype, self.device)
        octets, values = matrix.codes.view(torch.uint8), code_values(scheme.coding)
        octets.random_(generator=self._generator)
        if scheme.coding == "fp8":  # without NaN
            octets &= 0xFE
            values = values[::2]
        elif scheme.coding == "int4":  # With -8, the mean would be -0.5, and would swamp the rest of a sum.
            for shift in (0, 4):
                octets |= (octets & 15 << shift == 0).byte() << shift + 3
        if matrix.zeros is not None:
            matrix.zeros.fill_(middle(scheme.coding))
        scales = matrix.row_scales if matrix.scales is None else matrix.scales
        assert scales is not None
        scales.uniform_(0.75, 1.25, generator=self._generator).mul_(_SPREAD / values.std().item())
        return narrowed(matrix, narrow)

    def heights(self, wanted: Wanted) -> None:
        return None

    def cache_scales(self, stored: Stored, layer: int) -> None:
        return None


def _expected_scheme(format: Format | None, wanted: Wanted) -> Scheme | None:
    """A config does not say how many rows each of a part's modules has, so the first stands for all."""
    first = (wanted.stored.modules or wanted.stored.otherwise)[0]
    return None if format is None else format.expected_scheme(first.format(wanted.layer))


def _empty(scheme: Scheme, shape: Shape, dtype: torch.dtype, device: torch.device) -> Grouped:
    *stacked, rows, columns = shape
    stored = columns + -columns % PADDING
    group = max(LEAST_GROUP, scheme.group & -scheme.group) if scheme.group else WHOLE_ROW
    table = (*stacked, -(-stored // group), rows)
    codes = torch.empty(*stacked, rows, stored * scheme.bits // 16, dtype=torch.int16, device=device)
    return Grouped(
        scheme.coding,
        codes,
        columns,
        group,
        codes.new_empty(table, dtype=scheme.scale_dtype or dtype) if scheme.group else None,
        codes.new_empty(table, dtype=torch.bfloat16) if scheme.zeros else None,
        codes.new_ones(shape[:-1], dtype=torch.float32) if scheme.global_scale or not scheme.group else None,
    )
