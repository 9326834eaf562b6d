"""The reference that turns queries and keys by their positions, and stores keys and values."""

from torch import Tensor

from ..interface import Norm
from ..quantized import FP8, LARGEST_FP8
from .layers import normalize


def rotate_and_store(
    qkv: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotary: Tensor | None = None,
    head_norms: tuple[Norm, ...] | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, size = cache.shape
    tokens, heads, width = len(qkv), qkv.shape[1] // size - 2 * kv_heads, qkv.stride(0)
    # qkv is [T, H + 2G, D], and changes in place. as_strided takes a part of it in one call, not three.
    queries = qkv.as_strided((tokens, heads, size), (width, size, 1))
    stored = qkv.as_strided(
        (2, tokens, kv_heads, size), (kv_heads * size, width, size, 1), qkv.storage_offset() + heads * size
    )
    if head_norms is not None:
        for part, head_norm in zip((queries, *stored), head_norms, strict=False):
            part.copy_(normalize(part, head_norm))
    if rotary is not None:
        pairs = rotary.shape[1] // 2
        halves = qkv.as_strided((2, tokens, heads + kv_heads, pairs), (pairs, width, size, 1))
        cos, sin = rotary.index_select(0, positions).view(tokens, 1, 2, pairs).unbind(2)
        wide = halves.float()
        turned = wide * cos
        (a, b), (new_a, new_b) = wide.unbind(), turned.unbind()
        new_a.addcmul_(b, sin, value=-1)
        new_b.addcmul_(a, sin)
        halves.copy_(turned)
    if not (kept := slots >= 0).all():
        slots, stored = slots[kept], stored[:, kept]
    if cache_scales is not None:
        queries, stored = queries.mul_(cache_scales[0]), stored / cache_scales[:, None, None, None]
    if cache.dtype == FP8:
        cache[:, slots] = stored.clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8)
    else:  # indexing would wake every core for these few values
        cache.index_copy_(1, slots.long(), stored)
    return queries
