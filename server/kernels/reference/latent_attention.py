"""References for latent attention, which is attention with one key head whose values are its keys."""

import torch
from torch import Tensor

from ..interface import Norm, Scoring
from ..quantized import FP8, LARGEST_FP8
from .attention import Group, attend
from .layers import normalize


def store_latents(
    latents: Tensor,
    turning: Tensor,
    queries: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotary: Tensor,
    norm: Norm,
) -> None:
    rank = len(norm.weight)
    cos, sin = rotary.index_select(0, positions)[:, None].chunk(2, dim=2)
    a, b = torch.cat((turning, latents[:, None, rank:]), dim=1).float().chunk(2, dim=2)
    turned = torch.cat((a * cos - b * sin, b * cos + a * sin), dim=2)
    queries[..., rank:] = turned[:, :-1]
    stored, kept = torch.cat((normalize(latents[:, :rank], norm), turned[:, -1]), dim=1), slots >= 0
    if cache.dtype == FP8:
        stored = stored.clamp(-LARGEST_FP8, LARGEST_FP8)
    cache[0, slots[kept], 0] = stored[kept].to(cache.dtype)


def attend_latents(queries: Tensor, cache: Tensor, plan: list[Group], scale: float, rank: int) -> Tensor:
    return attend(queries, cache.expand(2, -1, -1, -1), plan, Scoring(scale)).view_as(queries)[..., :rank]
