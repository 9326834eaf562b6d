"""The kinds of matrix that kernels multiply by. grouped.py has the one for published formats and int8."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .grouped import LEAST_PEAK, Grouped

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = 448.0


@dataclass(frozen=True, slots=True)
class Quantized:
    """FP8 with one scale for each row, for the matrix units that multiply FP8 as it is.

    A product first quantizes each token of its input in the same way, whatever the size of the batch, so that
    requests do not affect each other.
    """

    values: Tensor  # [..., N, K]
    scales: Tensor  # [..., N] float32

    @classmethod
    def of(cls, matrix: Tensor, scales: Tensor | None = None) -> "Quantized":
        """Without `scales`, each row's largest magnitude becomes FP8's."""
        if scales is None:
            scales = matrix.abs().amax(-1).float().clamp_(min=LEAST_PEAK).mul_(1 / LARGEST_FP8)
        values = (matrix * scales.reciprocal()[..., None]).clamp_(-LARGEST_FP8, LARGEST_FP8)
        return cls(values.to(FP8), scales)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> "Quantized":
        return Quantized(self.values[index], self.scales[index])

    def widened(self) -> Tensor:
        return self.values.float().mul_(self.scales[..., None])


@dataclass(frozen=True, slots=True)
class Joined:
    """Parts that a checkpoint stores in different ways, one after the other: a matrix's rows, or experts."""

    parts: tuple["Matrix", ...]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, expert: int) -> "Matrix":
        for part in self.parts:
            if expert < len(part):
                return part[expert]
            expert -= len(part)
        raise IndexError(expert)

    def widened(self) -> Tensor:
        return torch.cat(
            [part.float() if isinstance(part, Tensor) else part.widened() for part in self.parts]
        )


Matrix = Tensor | Quantized | Grouped | Joined
