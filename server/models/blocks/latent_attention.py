"""Multi-head latent attention (MLA), in its absorbed form.

A token's keys and values are linear in one latent vector, so the cache holds just that, and one turned key
that all heads share. The keys' matrix is applied to the queries, and the values' matrix to the result.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.interface import Heads, Kernels, Norm
from ..interface import Batch
from ..linear import Linear
from ..memory import Latents
from ..rope import RopeTables
from ..spec import LatentAttention
from ..weights import Weights

_NORM_EPS = 1e-6  # of the two inner norms, whatever the model's others have


@dataclass(frozen=True, slots=True)
class LatentAttentionBlock:
    kernels: Kernels
    layer: int
    memory: Latents
    project: Linear  # to the queries or their own latent vector, and then to what the cache holds
    query_up: Linear | None
    latent_norm: Norm
    rope: Tensor
    scale: float
    keys: Tensor  # [H, key size, rank]
    values: Tensor  # [H, rank, value size]
    write: Linear

    @classmethod
    def load(
        cls, spec: LatentAttention, heads: Heads, weights: Weights, layer: int, norm: Norm, tables: RopeTables
    ) -> "LatentAttentionBlock":
        def inner_norm(part: str, width: int) -> Norm:
            return replace(weights.norm(part, layer, width=width), eps=_NORM_EPS)

        (count, _, cached), hidden = heads, len(norm.weight)
        query_size, up_size = spec.key_size + spec.rotary.size, spec.key_size + spec.value_size
        queries, query_up = (count, query_size), None
        if rank := spec.query_rank:
            shape, query_norm = (count * query_size, rank), inner_norm("query_norm", rank)
            queries, query_up = (
                (1, rank),
                weights.linear("query_up", layer, shape, [queries], norm=query_norm),
            )
        shape = (queries[0] * queries[1] + cached, hidden)
        up = weights.tensor("latent_up", layer, (count * up_size, spec.rank), [(count, up_size)])
        keys, values = up.view(-1, up_size, spec.rank).split([spec.key_size, spec.value_size], dim=1)
        return cls(
            weights.kernels,
            layer,
            Latents(Heads(weights.share(count), 1, cached)),
            weights.linear("latent_in", layer, shape, [queries, (1, cached)], norm=norm),
            query_up,
            inner_norm("latent_norm", spec.rank),
            tables.of(spec.rotary),
            spec.scale,
            keys,
            values.mT,
            weights.linear("out", layer, (hidden, count * spec.value_size), "columns"),
        )

    def read(self, x: Tensor, batch: Batch) -> Tensor:
        cache, slots, plan = batch.memory[self.layer]
        (heads, key_size, rank), cached = self.keys.shape, self.memory.heads.size
        queries, latents = self.project(x).tensor_split([-cached], dim=1)
        if self.query_up is not None:
            queries = self.query_up(queries.contiguous())
        plain, turning = queries.unflatten(1, (heads, -1)).tensor_split([key_size], dim=2)

        absorbed = x.new_empty(len(x), heads, cached)
        _multiply_heads(plain, self.keys, absorbed[..., :rank])
        self.kernels.store_latents(
            latents, turning, absorbed, cache, batch.rope_positions, slots, self.rope, self.latent_norm
        )
        mixed = self.kernels.attend_latents(absorbed, cache, plan, self.scale, rank)
        out = x.new_empty(len(x), heads, self.values.shape[2])
        _multiply_heads(mixed, self.values, out)
        return out.flatten(1)


def _multiply_heads(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    """[T, H, K] by [H, K, N] into [T, H, N]. cuBLAS takes these strides as they are."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
