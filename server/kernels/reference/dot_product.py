"""Plain attention. torch's own is the definition, but it is slow over a long context in bfloat16."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

# From these sizes on, the products repay compiling them for a shape that only this step has.
_MANY_QUERIES, MANY_KEYS = 16, 512
_MOST_SCORES = 1 << 23  # that exist at once


def dot_product_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """q is [B, G, Q, D], and k and v are [B, G, K, D]. mask is [B, 1, Q, K], and holds 0 or -inf."""
    large = q.shape[2] >= _MANY_QUERIES and k.shape[2] >= MANY_KEYS
    if large and q.dtype == torch.bfloat16 and _products_are_faster():
        return _by_products(q, k, v, mask, scale)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


@cache
def _products_are_faster() -> bool:
    """Without AMX, torch's fused kernel multiplies in float32, while its products use AVX-512 BF16."""
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def _by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    batch, heads, queries, _ = q.shape
    masks = q.new_zeros(()) if mask is None else mask
    masks = masks.expand(batch, 1, queries, k.shape[2])
    piece = max(1, _MOST_SCORES // (heads * k.shape[2]))
    mixed = q.new_empty(q.shape)
    for span in range(batch):
        keys, values = k[span].contiguous().mT, v[span].contiguous()
        for at in range(0, queries, piece):
            part, hiding = q[span, :, at : at + piece], masks[span, :, at : at + piece]
            # A product rounds its result to bfloat16, which is too coarse for a large score. So the first
            # only finds each query's best, and the second subtracts that before it rounds.
            scores = torch.baddbmm(hiding, part, keys, alpha=scale)
            torch.sub(hiding, scores.amax(-1, keepdim=True), out=scores).baddbmm_(part, keys, alpha=scale)
            mixed[span, :, at : at + piece] = torch.softmax(scores, -1, out=scores) @ values
    return mixed
