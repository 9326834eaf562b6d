"""Where pictures enter a decoder: as embeddings, as positions in two directions, and at later layers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..interface import Batch
from ..spec import PictureFeatures
from ..weights import PerToken, Weights

ROPE = "rope"  # carries the rows of the RoPE table for each token and column


def embed_pictures(x: Tensor, batch: Batch) -> Tensor:
    if batch.pictures is None or batch.pictures.features is None:
        return x
    return x.index_copy_(0, batch.pictures.places, batch.pictures.features[0])


def place_pictures(batch: Batch, axes: Tensor | None) -> Batch:
    """axes is [2 * pairs]: which of a token's three positions each column of the RoPE table follows."""
    if batch.pictures is None or axes is None:
        return batch
    batch.carried[ROPE] = batch.pictures.rope_positions.T[:, axes]
    return replace(
        batch, rope_positions=torch.arange(len(batch.tokens), dtype=torch.int32, device=axes.device)
    )


def rope_table(table: Tensor | None, batch: Batch) -> Tensor | None:
    """After `place_pictures`, it has a row for each of the step's tokens."""
    return table.gather(0, batch.carried[ROPE]) if table is not None and ROPE in batch.carried else table


@dataclass(frozen=True, slots=True)
class PictureFeaturesBlock:
    features: PerToken

    @classmethod
    def load(cls, spec: PictureFeatures, weights: Weights, layer: int, hidden: int) -> "PictureFeaturesBlock":
        def spread(x: Tensor, batch: Batch) -> Tensor:
            assert batch.pictures is not None and batch.pictures.features is not None
            return torch.zeros_like(x).index_copy_(
                0, batch.pictures.places, batch.pictures.features[spec.level]
            )

        return cls(weights.from_leader(lambda: spread, hidden))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return x if batch.pictures is None else x.add_(self.features(x, batch))
