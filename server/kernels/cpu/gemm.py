"""Linear layers, on weights rearranged for gemm.c, or packed for grouped.c."""

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import reference
from ..grouped import Grouped
from ..interface import Activation, Experts, Norm, Picks
from ..quantized import Joined, Matrix
from ..reference.gemm import Packed
from ..reference.layers import finish
from . import layers
from .library import Library, address, library

_ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4, "clamped_swiglu": 5}
_CODINGS = {"int4": 0, "int8": 1, "fp4": 2, "fp8": 3}
_SCALE_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_FEW_TOKENS = 32  # For more, widening a grouped matrix once is faster, and a norm is too large for the stack.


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
    if native is None or weight[0].nbytes % 4:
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
    tokens = x.shape[0]
    if norm is not None and not (tokens <= _FEW_TOKENS and isinstance(weight, Strips)):
        x, norm = layers.norm(x, norm), None
    if isinstance(weight, Strips) or (
        isinstance(weight, Grouped) and tokens <= _FEW_TOKENS and library(x.dtype)
    ):
        if out is None:
            width = weight.rows // 2 if gated else weight.rows
            out = x.new_empty(tokens, width) if residual is None else residual
        ending = (_ACTIVATIONS[activation], gated, out is residual, torch.get_num_threads())
        _product_in_c(x, weight, bias, norm, out, ending)
        return out
    if isinstance(weight, Joined):
        y = torch.cat([linear(x, part) for part in weight.parts], dim=1)
    elif isinstance(weight, Grouped) and library(x.dtype):
        y = _widened_product(x, weight)
    else:
        return reference.linear(
            x, weight, bias, activation=activation, gated=gated, residual=residual, out=out
        )
    return finish((y if bias is None else y.add_(bias)).to(x.dtype), activation, gated, residual, out)


def mix_experts(x: Tensor, picks: Picks, experts: Experts, residual: Tensor) -> Tensor:
    return reference.mix_experts(x, picks, experts, residual, linear)


def _product_in_c(
    x: Tensor,
    weight: Strips | Grouped,
    bias: Tensor | None,
    norm: Norm | None,
    out: Tensor,
    ending: tuple[int, ...],
) -> None:
    tokens = x.shape[0]
    if isinstance(weight, Grouped):
        native, inputs = library(x.dtype), torch.empty(tokens, weight.stored_columns, dtype=torch.float32)
        assert native is not None
        native.grouped_product(
            address(x), _described(weight), address(bias), address(out), address(inputs), tokens, *ending
        )
    elif norm is None:
        weight.native.product(
            address(x), weight.words.data_ptr(), address(bias), address(out),
            tokens, weight.rows, weight.depth, *ending,
        )  # fmt: skip
    else:
        weight.native.normed_product(
            address(x), address(norm.weight), address(norm.bias), weight.words.data_ptr(), address(bias),
            address(out), tokens, weight.rows, weight.depth, norm.weight.dtype == torch.float32,
            norm.centered, *ending, norm.eps,
        )  # fmt: skip


def _widened_product(x: Tensor, weight: Grouped) -> Tensor:
    if not (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        x = x.float()  # torch would emulate bfloat16, several times slower
    x = x if weight.order is None else x.index_select(1, weight.order)
    native, wide = library(x.dtype), x.new_empty(weight.rows, x.shape[1])
    assert native is not None
    native.widen_grouped(_described(weight), address(wide), x.shape[1], torch.get_num_threads())
    return x @ wide.T


def _described(weight: Grouped) -> ctypes.Array[ctypes.c_int64]:
    """As grouped.c's `matrix`."""
    tensors = (weight.codes, weight.scales, weight.zeros, weight.row_scales, weight.order)
    scale_dtype = 0 if weight.scales is None else _SCALE_DTYPES[weight.scales.dtype]
    return (ctypes.c_int64 * 11)(
        *(address(tensor) or 0 for tensor in tensors), weight.rows, weight.columns, weight.stored_columns,
        weight.group.bit_length() - 1, _CODINGS[weight.coding], scale_dtype,
    )  # fmt: skip
