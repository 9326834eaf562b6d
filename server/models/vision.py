"""What a family says about its images. Their processor and their encoder are transformers' own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .spec import DecoderSpec


class Tile(NamedTuple):
    inputs: Mapping[str, Tensor]  # the keywords of `get_image_features`
    tokens: int
    columns: int = 0  # as in `Picture`


@dataclass(frozen=True)
class Vision:
    spec: DecoderSpec  # of the language model, when it sees
    placeholder: str  # what the chat template writes for an image
    token: str  # each of a tile's tokens
    # From the processor and its result for one image: the text in the placeholder's place, and the tiles.
    cut: Callable[[Any, Mapping[str, Any]], tuple[str, list[Tile]]]
    filler: int = 0  # the id that the language model is given for those tokens
    # More keywords for the processor, from the processor and the most tokens that a tile should have.
    options: Callable[[Any, int], Mapping[str, Any]] = field(default=lambda processor, most: {})
