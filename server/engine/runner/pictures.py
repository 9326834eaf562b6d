"""A step's pictures: the places and positions of their tokens, and what the encoder makes of them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import POSITIONS, ROPE_POSITIONS, TOKENS, Ints
from ...models.memory import Picture
from ..scheduler.step import Sequence

if TYPE_CHECKING:
    from ...checkpoints.images import ImageEncoder

# The rows of `lay_out_pictures`' result. Those between hold the two further RoPE positions.
IN_PICTURE, BOUNDS = 0, 3


class Piece(NamedTuple):
    """Some of a picture's tokens."""

    picture: Picture
    first: int
    end: int


def lay_out_pictures(sequences: list[Sequence], counts: Ints, inputs: Ints) -> tuple[Ints, list[Piece]]:
    """Corrects the inputs' RoPE positions. Returns [4, T] more inputs, or none if no token is a picture's."""
    offsets, pieces, found = (counts.cumsum() - counts).tolist(), [], []
    for sequence, offset, count in zip(sequences, offsets, counts.tolist(), strict=True):
        if not sequence.pictures:
            continue
        own = inputs[:, offset : offset + count]
        if own[POSITIONS, 0] >= sequence.prompt_length:
            own[ROPE_POSITIONS] -= sequence.saved_positions
            continue
        for start, picture in sequence.pictures:
            behind = start - int(own[POSITIONS, 0])
            first, end = max(0, behind), min(count, behind + picture.tokens)
            if first < end:
                pieces.append(Piece(picture, first - behind, end - behind))
                found.append((slice(offset + first, offset + end), start))
            if picture.columns:  # All of its tokens have its first position on this axis.
                within = (own[POSITIONS] - start).clip(min=0)
                own[ROPE_POSITIONS] -= np.where(within < picture.tokens, within, picture.saved_positions)
    if not pieces:
        return np.empty((4, 0), np.int32), []
    more = np.stack(
        (np.zeros_like(inputs[TOKENS]), inputs[ROPE_POSITIONS], inputs[ROPE_POSITIONS], inputs[POSITIONS])
    )
    for (picture, first, end), (places, start) in zip(pieces, found, strict=True):
        more[IN_PICTURE, places], more[BOUNDS, places] = 1, start + picture.tokens - 1
        inputs[TOKENS, places] = picture.filler
        if picture.columns:
            more[1:BOUNDS, places] += np.divmod(np.arange(first, end, dtype=np.int32), picture.columns)
    return more, pieces


class Features:
    """It keeps those of the last step that had pictures, as a chunk may end inside one."""

    def __init__(self, encoder: "ImageEncoder") -> None:
        self._encoder = encoder
        self._kept: dict[bytes, Tensor] = {}

    def of(self, pieces: list[Piece]) -> Tensor:
        """[levels, their tokens, hidden]."""
        return torch.cat(list(self._each(pieces)), dim=1)

    def _each(self, pieces: list[Piece]) -> Iterator[Tensor]:
        before, self._kept = self._kept, {}
        for picture, first, end in pieces:
            if picture.digest not in before:
                before[picture.digest] = self._encoder.encode(picture)
            if end < picture.tokens:
                self._kept[picture.digest] = before[picture.digest]
            yield before[picture.digest][:, first:end]
