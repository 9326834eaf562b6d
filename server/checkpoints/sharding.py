"""Tensor parallelism: each rank has some of every layer's heads and of its feed-forward width.

A rank's decoder is an ordinary, narrower one, whose blocks' results are summed over the ranks. Only the
leader has the embedding and the head, so the others never see a token and cannot disagree about one.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import StartupError
from ..models.decoder import Decoder
from ..models.interface import Batch
from ..models.linear import Writer
from ..models.spec import Attention, DecoderSpec, DenseAndMixture, GatedDelta, Layer, Spec
from ..models.weights import PerToken, Shape, Split, Weights
from ..parallel.group import Ranks
from .sources import Cut, Source
from .weights import LoadedWeights, Recipe


def check_count(spec: Spec, count: int) -> DecoderSpec:
    if not isinstance(spec, DecoderSpec):
        raise StartupError(
            "--tensor-parallel supports only decoders, and not encoder-decoders or encoders. Leave it out."
        )
    heads, widths = spec.heads, sorted({width for layer in spec.layers for width in _widths(layer)})
    attentions = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, Attention)]
    kv_heads = sorted({heads.kv, *(attention.heads.kv for attention in attentions if attention.heads)})
    linear = sorted({layer.mixer.key_heads for layer in spec.layers if isinstance(layer.mixer, GatedDelta)})
    counts = [
        n
        for n in range(1, heads.query + 1)
        if all(whole % n == 0 for whole in (heads.query, *linear, *widths))
        and all(kv % n == 0 or n % kv == 0 for kv in kv_heads)
    ]
    if count not in counts:
        more = "".join(f", {keys} linear key heads" for keys in linear)
        raise StartupError(
            f"--tensor-parallel {count} cannot share out {heads.query} query heads, "
            f"{' and '.join(map(str, kv_heads))} KV heads"
            f"{more} and a feed-forward width of {' and '.join(map(str, widths))}. "
            f"These sizes can: {', '.join(map(str, counts))}."
        )
    return spec


def _widths(layer: Layer) -> tuple[int, ...]:
    block = layer.feed_forward
    return (block.dense.width, block.mixture.width) if isinstance(block, DenseAndMixture) else (block.width,)


class ShardedDecoder(Decoder):
    def __init__(self, source: Source, recipe: Recipe, context_length: int, ranks: Ranks) -> None:
        self._ranks = ranks
        spec = check_count(recipe.spec, ranks.count)
        super().__init__(spec, _ShardedWeights(source, recipe, ranks), context_length)

    def _load_ends(self, weights: Weights) -> None:
        if self._ranks.rank == 0:
            super()._load_ends(weights)

    def _embed(self, batch: Batch) -> Tensor:
        if self._ranks.rank == 0:
            return self._ranks.broadcast(super()._embed(batch))
        x = batch.tokens.new_empty(len(batch.tokens), self.dimensions.hidden_size, dtype=self.dtype)
        return self._ranks.broadcast(x)


class _ShardedWeights(LoadedWeights):
    def __init__(self, source: Source, recipe: Recipe, ranks: Ranks) -> None:
        super().__init__(source, recipe)
        self._ranks = ranks

    def share(self, units: int) -> int:
        return max(1, units // self._ranks.count)

    def own_part(self, values: Tensor) -> Tensor:
        return values.chunk(self._ranks.count)[self._ranks.rank].to(self.device)

    def all_reduced(self, write: Writer) -> Writer:
        ranks = self._ranks

        def write_sum(x: Tensor, residual: Tensor | None = None) -> Tensor:
            y = ranks.all_reduce(write(x))
            return y if residual is None else residual.add_(y)

        return write_sum

    def from_leader(self, load: Callable[[], PerToken], width: int) -> PerToken:
        ranks = self._ranks
        compute: PerToken = load() if ranks.rank == 0 else lambda x, batch: x.new_empty(len(x), width)
        return lambda x, batch: ranks.broadcast(compute(x, batch))

    def bias(
        self, part: str, layer: int, width: int, split: Split = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        if split != "columns":
            return super().bias(part, layer, width, split, dtype)
        bias = super().bias(part, layer, width, None, dtype)
        return bias.zero_() if self._ranks.rank else bias  # the sum must count it once

    def _cut(self, shape: Shape, split: Split) -> tuple[Shape, Cut | None]:
        rank, count = self._ranks.rank, self._ranks.count
        if split is None:
            return shape, None
        if isinstance(split, str):
            width = shape[-1] // count
            return (*shape[:-1], width), Cut(shape, columns=slice(rank * width, (rank + 1) * width))
        pieces, start = [], 0
        for units, size in split:
            first = start + rank * units // count * size
            pieces.append(torch.arange(first, first + self.share(units) * size))
            start += units * size
        rows, stacked = torch.cat(pieces), shape[:-2]  # experts' matrices count as one
        return (*stacked, len(rows) // math.prod(stacked), *shape[len(stacked) + 1 :]), Cut(shape, rows)
