"""Chooses the kernels for a linear layer.

A few tokens only wait for the weights to arrive. Our kernels read them faster than cuBLAS does, and absorb
the activation, the residual and, for the fewest, the norm. Many tokens go to cuBLAS or gated_gemm.py.
"""

import torch
import triton
from torch import Tensor

from ..grouped import Grouped
from ..interface import Activation, Norm
from ..quantized import Joined, Matrix, Quantized
from . import gated_gemm, grouped, launch, normalization, quantized
from .activation import activate_rows
from .gemm import Tiles, absorbable, product
from .skinny_gemm import skinny_gemm


def prepare(weight: Tensor) -> Tensor:
    return weight


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if isinstance(weight, Joined):
        x, norm = absorbable(x, norm)
        y = torch.cat([linear(x, part, norm=norm) for part in weight.parts], dim=1)
        y = y if bias is None else y.add_(bias)
        if activation is not None:
            return activate_rows(y, activation, gated)
        return residual.add_(y) if residual is not None else y if out is None else out.copy_(y)
    if isinstance(weight, Quantized):
        return quantized.linear(x, weight, bias, norm, activation, gated, residual, out)
    if isinstance(weight, Grouped):
        if weight.order is not None:
            x, norm = grouped.in_stored_order(x, weight.order, norm), None
        if not grouped.is_worth_widening(len(x), weight, x.element_size()):
            return grouped.linear(x, weight, bias, norm, activation, gated, residual, out)
        weight = grouped.widen(weight, x.shape[1], x.dtype)
    count, depth = x.shape
    tiles = choose_tiles(count, len(weight), depth, x.element_size(), activation is not None)
    if tiles is None:
        x = x if norm is None else normalization.norm(x, norm)
        fused = gated and bias is None and count >= gated_gemm.LEAST_TOKENS
        if activation is not None and fused and gated_gemm.supports(weight, x.dtype):
            return gated_gemm.gated_gemm(x, weight, activation, x.dtype)
        return _through_cublas(x, weight, bias, activation, gated, residual, out)
    if out is None:
        out = x.new_empty(count, len(weight) // 2 if gated else len(weight)) if residual is None else residual
    if tiles.sliced:
        return skinny_gemm(x, weight, bias, out, tiles, norm, activation, add=residual is not None)
    x, norm = absorbable(x, norm)
    return product(x, weight, bias, out, tiles, norm, activation, add=residual is not None)


def choose_tiles(count: int, rows: int, depth: int, itemsize: int, activated: bool) -> Tiles | None:
    """None is for products that are not bound by reading their weights."""
    card = launch.card()
    # A router's matrix is so small that each token can read it from L2, for less than a launch of cuBLAS.
    read_by_each = triton.next_power_of_2(count) * rows * depth * itemsize
    if count == 1 or (rows <= 512 < depth and count <= 64 and read_by_each <= 12 << 20):
        return _gemv_tiles(rows, depth)
    if itemsize > 2:
        return None
    # Each short tile reads all of the tokens, so from nine of them a tall matrix is better in taller tiles.
    if count <= 8 or (count <= 16 and rows <= 32 * card.multiprocessors):
        return _skinny_tiles(count, depth, activated)
    if rows < 24 * card.multiprocessors:  # Too few of the tiles below to occupy the card.
        return None
    if count <= 32 and card.hopper and 32 < rows / card.multiprocessors <= 64:
        return Tiles(64, 64, 128, warps=4, stages=6)  # tiles of 32 rows would need a second, half-empty wave
    if count <= 16:
        return Tiles(16, 32, 256, warps=4, stages=6 if card.shared_memory >= 160 << 10 else 4)
    if count <= 64 and card.hopper and rows <= 32 * card.multiprocessors:
        return Tiles(64, 32, 128, warps=4, stages=8)
    # From here cuBLAS reads the weights as fast, and all that is left to save is the activation's kernel.
    if not (activated and card.hopper) or count > 128:
        return None
    return Tiles(64, 64, 128, warps=4, stages=3) if count <= 64 else Tiles(128, 128, 64, warps=8, stages=6)


def _gemv_tiles(rows: int, depth: int) -> Tiles:
    if rows <= 512 or 2048 < depth < 4096:
        return Tiles(1, 4, min(2048, triton.next_power_of_2(depth)), warps=4, stages=1)
    if depth <= 2048:
        return Tiles(1, 4, min(1024, triton.next_power_of_2(depth)), warps=2, stages=1)
    return Tiles(1, 8, 2048, warps=8, stages=1) if depth <= 8192 else Tiles(1, 4, 4096, warps=8, stages=1)


def _skinny_tiles(count: int, depth: int, activated: bool) -> Tiles:
    roomy = launch.card().shared_memory >= 160 << 10
    if count > 8:
        return Tiles(16, 16, 512, warps=4, stages=4 if roomy else 3, sliced=True)
    if activated and depth >= 4096:
        return Tiles(8, 8, 1024, warps=4, stages=3, sliced=True)
    return Tiles(8, 16, 512, warps=4, stages=5 if roomy else 4, sliced=True)


def _through_cublas(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    gated: bool,
    residual: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    if residual is not None:
        residual.addmm_(x, weight.T)
        return residual if bias is None else residual.add_(bias)
    y = torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
    return y if activation is None else activate_rows(y, activation, gated)
