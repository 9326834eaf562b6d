"""Matrices in eight bits, with one scale for each row."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448.0, torch.int8: 127.0}
LEAST_PEAK = 1e-20  # a row of zeros is scaled as if it reached this


@dataclass(frozen=True, slots=True)
class Quantized:
    """Stands for values * scales[..., None].

    A product with int8 weights takes its input as it is. One with FP8 weights first quantizes each token of
    its input in the same way, whatever the size of the batch, so that requests do not affect each other.
    """

    values: Tensor  # [..., N, K] int8 or FP8
    scales: Tensor  # [..., N] float32

    @classmethod
    def of(cls, matrix: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> "Quantized":
        """Without `scales`, each row's largest magnitude becomes the dtype's."""
        largest = LARGEST[dtype]
        if scales is None:
            scales = matrix.abs().amax(-1).float().clamp_(min=LEAST_PEAK).mul_(1 / largest)
        values = (matrix * scales.reciprocal()[..., None]).clamp_(-largest, largest)
        return cls((values if dtype == FP8 else values.round_()).to(dtype), scales)

    def __getitem__(self, index: int) -> "Quantized":
        return Quantized(self.values[index], self.scales[index])

    def widened(self) -> Tensor:
        return self.values.float().mul_(self.scales[..., None])


Matrix = Tensor | Quantized
