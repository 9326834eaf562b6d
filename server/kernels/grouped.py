"""Matrices of 4-bit or 8-bit codes, with a scale for each group of a row's columns.

Every published format becomes this one layout as it loads. Products multiply the input as it is.
Scales and zeros that were bytes take 16 bits, which is exact: loading bytes makes Triton pass every weight
through shared memory.

A row's codes are stored in **units** of 16 halfwords. Field j of halfword i, counted from the low end, is the
unit's column 16 * j + i. So one shift and one mask turn a unit into 16 neighbouring columns, which is a
CPU's vector, a tensor core's depth, and the smallest group.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Coding = Literal["int4", "int8", "fp4", "fp8"]  # unsigned integers, E2M1 and E4M3
BITS: dict[Coding, int] = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
LEAST_GROUP = 16
WHOLE_ROW = 1 << 20  # a group that no row outgrows
LEAST_PEAK = 1e-20  # a row of zeros is scaled as if it reached this
PADDING = 64  # rows are padded to a multiple of this many columns
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, slots=True)
class Grouped:
    """A value is (what its code stands for - zero) * scale * row scale. A leading axis is for experts."""

    coding: Coding
    codes: Tensor  # [..., N, halfwords] int16
    columns: int  # K, the width of the input
    group: int  # columns that share a scale and a zero: a power of two, from LEAST_GROUP
    scales: Tensor | None = None  # [..., groups, N] float32, float16 or bfloat16
    zeros: Tensor | None = None  # [..., groups, N] bfloat16. Without them, integers count from their middle.
    row_scales: Tensor | None = None  # [..., N] float32
    # [..., stored columns] int32: the input's column for each stored one, if groups were not neighbours
    order: Tensor | None = None

    @classmethod
    def in_int8(cls, matrix: Tensor) -> "Grouped":
        """Rounds a matrix. Each row's largest magnitude becomes 127."""
        scales = matrix.abs().amax(-1).float().clamp_(min=LEAST_PEAK).mul_(1 / 127)
        codes = (matrix * scales.reciprocal()[..., None]).round_().add_(middle("int8")).byte()
        return cls("int8", pack(codes, 8), matrix.shape[-1], WHOLE_ROW, row_scales=scales)

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def stored_columns(self) -> int:
        return self.codes.shape[-1] * 16 // BITS[self.coding]

    @property
    def tensors(self) -> dict[str, Tensor]:
        names = ("codes", "scales", "zeros", "row_scales", "order")
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    def with_tensors(self, make: Callable[[str, Tensor], Tensor]) -> "Grouped":
        """Replaces each of its tensors, given its name."""
        made: dict[str, Any] = {name: make(name, tensor) for name, tensor in self.tensors.items()}
        return replace(self, **made)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, expert: int) -> "Grouped":
        return self.with_tensors(lambda _, tensor: tensor[expert])

    def widened(self) -> Tensor:
        """[..., N, K] float32."""
        codes = unpack(self.codes, BITS[self.coding])
        values = code_values(self.coding).to(codes.device)[codes.int()]
        groups = torch.arange(self.stored_columns, device=codes.device) // self.group
        if self.zeros is not None:
            values -= self.zeros.mT[..., groups].float() - middle(self.coding)
        if self.scales is not None:
            values *= self.scales.float().mT[..., groups]
        if self.row_scales is not None:
            values *= self.row_scales[..., None]
        if self.order is None:
            return values[..., : self.columns]
        plain = values.new_zeros(*values.shape[:-1], self.columns)  # Padding repeats a column, with zeros.
        return plain.scatter_add_(-1, self.order.long()[..., None, :].expand_as(values), values)


def middle(coding: Coding) -> int:
    """The code that stands for 0, where there are no zeros."""
    return 1 << (BITS[coding] - 1) if coding.startswith("int") else 0


def code_values(coding: Coding) -> Tensor:
    if coding == "fp4":
        return torch.tensor([sign * value for sign in (1, -1) for value in _E2M1])
    codes = torch.arange(1 << BITS[coding])
    return (
        codes.byte().view(torch.float8_e4m3fn).float() if coding == "fp8" else codes.float() - middle(coding)
    )


def pack(codes: Tensor, bits: int) -> Tensor:
    """From [..., K] uint8, one code to a byte."""
    planes = F.pad(codes, (0, -codes.shape[-1] % PADDING)).reshape(*codes.shape[:-1], -1, 2, 8 // bits, 16)
    halves = planes[..., 0, :] if bits == 8 else planes[..., 0, :] | planes[..., 1, :] << 4
    return halves.mT.flatten(-3).view(torch.int16)


def unpack(packed: Tensor, bits: int) -> Tensor:
    halves: Tensor = packed.view(torch.uint8).unflatten(-1, (-1, 16, 2)).mT
    return halves.flatten(-3) if bits == 8 else torch.stack((halves & 15, halves >> 4), -2).flatten(-4)
