"""Tensor parallelism: each rank has some of every layer's heads and of its feed-forward width.

A rank's decoder is an ordinary, narrower one, whose blocks' results are summed over the ranks. Only the
leader has the embedding and the head, so the others never see a token and cannot disagree about one.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import StartupError
from ..kernels.interface import Heads
from ..models.decoder import Decoder
from ..models.interface import Batch
from ..models.linear import Writer
from ..models.spec import DecoderSpec, Mixture, Spec
from ..models.weights import Weights
from ..parallel.group import Ranks
from .sources import Cut, Shape, Source
from .weights import LoadedWeights, Recipe

_SUMMED = ("out", "down", "experts_down")  # these parts are cut by columns


def check_count(spec: Spec, count: int) -> DecoderSpec:
    if not isinstance(spec, DecoderSpec):
        raise StartupError("--tensor-parallel does not support encoder-decoders. Leave it out.")
    heads, widths = spec.heads, sorted({layer.feed_forward.width for layer in spec.layers})
    counts = [
        n
        for n in range(1, heads.query + 1)
        if all(whole % n == 0 for whole in (heads.query, *widths))
        and (heads.kv % n == 0 or n % heads.kv == 0)
    ]
    if count not in counts:
        raise StartupError(
            f"--tensor-parallel {count} cannot share out {heads.query} query heads, {heads.kv} KV heads and "
            f"a feed-forward width of {' and '.join(map(str, widths))}. "
            f"These sizes can: {', '.join(map(str, counts))}."
        )
    return spec


class ShardedDecoder(Decoder):
    def __init__(self, source: Source, recipe: Recipe, context_length: int, ranks: Ranks) -> None:
        self._ranks = ranks
        whole = check_count(recipe.spec, ranks.count)
        weights = _ShardedWeights(source, recipe, whole, ranks)
        super().__init__(_narrowed(whole, ranks.count), weights, context_length)

    def _load_ends(self, weights: Weights) -> None:
        if self._ranks.rank == 0:
            super()._load_ends(weights)

    def _embed(self, batch: Batch) -> Tensor:
        if self._ranks.rank == 0:
            return self._ranks.broadcast(super()._embed(batch))
        x = batch.tokens.new_empty(len(batch.tokens), self.dimensions.hidden_size, dtype=self.dtype)
        return self._ranks.broadcast(x)


def _narrowed(spec: DecoderSpec, count: int) -> DecoderSpec:
    """With fewer KV heads than ranks, neighbouring ranks have copies of the same one."""
    layers = tuple(
        replace(layer, feed_forward=replace(layer.feed_forward, width=layer.feed_forward.width // count))
        for layer in spec.layers
    )
    query, kv, size = spec.heads
    return replace(spec, layers=layers, heads=Heads(query // count, max(1, kv // count), size))


class _ShardedWeights(LoadedWeights):
    """It is asked for a narrowed spec's shapes, and finds them in the whole tensors."""

    def __init__(self, source: Source, recipe: Recipe, whole: DecoderSpec, ranks: Ranks) -> None:
        super().__init__(source, recipe)
        self._whole = whole
        self._ranks = ranks

    def tensor(self, part: str, layer: int, shape: Shape, kind: str = "weight") -> Tensor:
        tensor = super().tensor(part, layer, shape, kind)
        counted_by_the_leader = kind == "bias" and part in _SUMMED and self._ranks.rank > 0
        return tensor.zero_() if counted_by_the_leader else tensor

    def by_head(self, make: Callable[[int], Tensor]) -> Tensor:
        return make(self._whole.heads.query).chunk(self._ranks.count)[self._ranks.rank].to(self.device)

    def summed(self, write: Writer) -> Writer:
        ranks = self._ranks

        def write_sum(x: Tensor, residual: Tensor | None = None) -> Tensor:
            y = ranks.sum(write(x))
            return y if residual is None else residual.add_(y)

        return write_sum

    def _cut(self, part: str, layer: int, shape: Shape) -> Cut | None:
        rank, count = self._ranks.rank, self._ranks.count
        if part in _SUMMED and len(shape) > 1:
            return Cut(
                (*shape[:-1], shape[-1] * count), columns=slice(rank * shape[-1], (rank + 1) * shape[-1])
            )
        if part == "qkv":
            query, kv, size = self._whole.heads
            queries = torch.arange(query).chunk(count)[rank]
            keys = query + (queries // (query // kv)).unique()
            rows = torch.cat((queries, keys, keys + kv))[:, None] * size + torch.arange(size)
            return Cut(((query + 2 * kv) * size, *shape[1:]), rows.flatten())
        if part in ("up", "experts_up"):
            whole: Shape
            block = self._whole.layers[layer].feed_forward
            if isinstance(block, Mixture):
                whole, runs = (block.experts, 2 * block.width, shape[-1]), 2 * block.experts
            else:
                whole, runs = (shape[0] * count, *shape[1:]), 2 if block.gated else 1
            return Cut(whole, torch.arange(runs * block.width).view(runs, count, -1)[:, rank].flatten())
        return None
