"""Calls layers.c."""

import torch
from torch import Tensor

from .. import reference
from ..interface import Norm
from .library import address, library


def norm(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    if (native := library(x.dtype)) is None:
        return reference.norm(x, norm, residual)
    y = torch.empty_like(x)
    native.norm(
        address(x), address(norm.weight), address(norm.bias), address(y),
        *x.shape, norm.weight.dtype == torch.float32, norm.centered, torch.get_num_threads(), norm.eps,
    )  # fmt: skip
    return y if residual is None else residual.add_(y)


def rotate_and_store(
    qkv: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotary: Tensor | None = None,
    head_norms: tuple[Norm, ...] | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    if (native := library(cache.dtype)) is None:
        return reference.rotate_and_store(qkv, cache, positions, slots, rotary, head_norms, cache_scales)
    (tokens, width), (_, pool, kv_heads, size) = qkv.shape, cache.shape
    qkv = qkv.contiguous()
    heads = width // size - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, size)
    query_gain, key_gain, value_gain, *_ = *(norm.weight for norm in head_norms or ()), None, None, None
    native.rotate_and_store(
        address(qkv), address(queries), address(cache), address(positions), address(slots),
        address(rotary), address(query_gain), address(key_gain), address(value_gain),
        tokens, heads, kv_heads, size, 0 if rotary is None else rotary.shape[1] // 2, pool,
        key_gain is not None and key_gain.dtype == torch.float32, torch.get_num_threads(),
        0.0 if head_norms is None else head_norms[0].eps,
    )  # fmt: skip
    return queries
