"""Linear layers with FP8 weights and inputs. kernels/quantized.py says what they compute."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..grouped import LEAST_PEAK
from ..interface import Activation, Norm
from ..quantized import FP8, LARGEST_FP8, Quantized
from . import gated_gemm, launch
from .activation import activate_rows
from .gemm import Scales, Tiles, product
from .launch import let_next_start, run, wait
from .normalization import normalize

_FEW = 128  # tokens, up to which a product is bound by reading its weights
_PER_LARGEST = tl.constexpr(1 / LARGEST_FP8)
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)


def linear(
    x: Tensor,
    matrix: Quantized,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    gated: bool,
    residual: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    dtype, count = x.dtype, len(x)
    x, weight, scales = operands(x, matrix, norm)
    if count > _FEW:
        if activation is not None and gated and bias is None and gated_gemm.supports(weight, dtype):
            return gated_gemm.gated_gemm(x, weight, activation, dtype, scales)
        if out is None and _torch_supports(weight, dtype):
            y = _through_torch(x, weight, scales, bias)
            if activation is not None:
                return activate_rows(y, activation, gated)
            return y if residual is None else residual.add_(y)
    if out is None:
        width = len(weight) // 2 if gated else len(weight)
        out = x.new_empty(count, width, dtype=dtype) if residual is None else residual
    tiles = choose_tiles(count, x.shape[1])
    return product(x, weight, bias, out, tiles, None, activation, residual is not None, scales)


def operands(x: Tensor, matrix: Quantized, norm: Norm | None = None) -> tuple[Tensor, Tensor, Scales]:
    """What a product with this matrix multiplies."""
    values, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)
    gain, bias, eps = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    block = triton.next_power_of_2(x.shape[1])
    run(
        _quantize_tokens, (len(x),), x, gain, bias, values, scales, eps, WIDTH=x.shape[1], BLOCK=block,
        CENTERED=norm is not None and norm.centered, num_warps=min(16, max(1, block // 512)),
    )  # fmt: skip
    return values, matrix.values, Scales(scales, matrix.scales)


def choose_tiles(count: int, depth: int) -> Tiles:
    if count == 1:
        return Tiles(1, 4, min(2048, triton.next_power_of_2(depth)), warps=4, stages=1)
    if not launch.card().hopper:
        return Tiles(16, 32, 256, warps=4, stages=4) if count <= 16 else Tiles(64, 64, 128, warps=4, stages=4)
    # The wide matrix instructions, which alone multiply FP8 as it is, take 64 tokens.
    return Tiles(128, 64, 128, warps=4, stages=6) if count > 64 else Tiles(64, 64, 256, warps=4, stages=5)


def _torch_supports(weight: Tensor, result: torch.dtype) -> bool:
    return launch.card().hopper and result == torch.bfloat16 and len(weight) % 16 == weight.shape[1] % 16 == 0


def _through_torch(x: Tensor, weight: Tensor, scales: Scales, bias: Tensor | None) -> Tensor:
    assert scales.tokens is not None and scales.rows is not None
    by_token, by_row = scales.tokens[:, None], scales.rows[None, :]
    return torch._scaled_mm(
        x, weight.T, by_token, by_row, bias, out_dtype=torch.bfloat16, use_fast_accum=True
    )


@triton.jit
def _quantize_tokens(
    x, weight, bias, values, scales, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CENTERED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = token.to(tl.int64) * WIDTH + columns, columns < WIDTH
    if weight is not None:
        gain = tl.load(weight + columns, inside, 0).to(tl.float32)
    wait(PDL)
    y = tl.load(x + at, inside, 0).to(tl.float32)
    if weight is not None:
        y = normalize(y, gain, bias, eps, WIDTH, CENTERED)
    scale = tl.maximum(tl.max(tl.abs(y)), _LEAST_PEAK) * _PER_LARGEST
    tl.store(values + at, y * tl.div_rn(1.0, scale), inside)
    tl.store(scales + token, scale)
