"""Linear layers, on weights rearranged for gemm.c."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import reference
from ..interface import Activation, Norm
from ..quantized import Matrix
from ..reference.gemm import Packed
from . import layers
from .library import Library, address, library

_ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4}


@dataclass(frozen=True, slots=True)
class Strips:
    """A strip is as many rows as a vector register has lanes, interleaved so that it is read in one pass.

    Each half of the matrix has strips of its own, so that a gate and its value are computed side by side.
    """

    words: Tensor  # [2, strips, depth, lanes] int32, with zeros past each half's last row
    rows: int
    depth: int  # in words
    native: Library


def prepare(weight: Tensor) -> Strips | Packed | Tensor:
    if weight.is_meta:
        return weight
    native = library(weight.dtype)
    has_matrix_unit = weight.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()  # oneDNN uses it
    if native is None or has_matrix_unit or weight[0].nbytes % 4:
        return reference.prepare(weight)
    lanes, plain = native.lanes, weight.contiguous().view(torch.int32)
    rows, depth = plain.shape
    words = plain.new_zeros(2, -(-rows // (2 * lanes)), depth, lanes)
    for strips, half in zip(words, plain.tensor_split(2), strict=True):
        whole, rest = divmod(len(half), lanes)
        strips[:whole] = half[: whole * lanes].view(whole, lanes, depth).mT
        strips[whole : whole + 1, :, :rest] = half[whole * lanes :].T
    return Strips(words, rows, depth, native)


def linear(
    x: Tensor,
    weight: Strips | Packed | Matrix,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if norm is not None:
        x = layers.norm(x, norm)
    if not isinstance(weight, Strips):
        return reference.linear(
            x, weight, bias, activation=activation, gated=gated, residual=residual, out=out
        )
    tokens = x.shape[0]
    if out is None:
        out = (
            x.new_empty(tokens, weight.rows // 2 if gated else weight.rows) if residual is None else residual
        )
    weight.native.product(
        address(x), address(weight.words), address(bias), address(out),
        tokens, weight.rows, weight.depth, _ACTIVATIONS[activation], gated, out is residual,
        torch.get_num_threads(),
    )  # fmt: skip
    return out
