"""What the engine needs from a model. Shapes are named as in kernels/interface.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..kernels.interface import Heads


@dataclass(frozen=True)
class Dimensions:
    layers: int  # those that keep keys and values
    heads: Heads
    hidden_size: int
    vocab_size: int
    context_length: int  # the smaller of the model's own and the limit that it was loaded with


@dataclass(frozen=True)
class Batch:
    """One step's tokens, flat. Rows past the real tokens are padding, and may turn into NaN."""

    tokens: Tensor  # [T] int32
    positions: Tensor  # [T] int32
    slots: Tensor  # [T] int32
    attention: Any  # the kernels' plan
    cross_attention: Any = None  # an encoder-decoder's plan over each prompt's slots
    pause: Callable[[], None] = lambda: None  # call it before each layer: a CPU answers aborts then


class Model(Protocol):
    """Its methods are captured in CUDA graphs: they never read a tensor's values on the host."""

    @property
    def dimensions(self) -> Dimensions: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        """Fills the batch's slots in cache [layers, 2, S, G, D]. Returns [T, hidden], not yet normed."""

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Turns rows of `forward`'s result, [n, hidden], into logits. Fills and returns `out`, [n, V]."""


@runtime_checkable
class EncoderDecoder(Model, Protocol):
    """A row holds the prompt, then `start_token`, then the answer. `forward` sees only the last two."""

    @property
    def start_token(self) -> int: ...

    def encode(self, batch: Batch, cache: Tensor) -> None:
        """Reads whole prompts, and fills their slots with each layer's cross-attention keys and values."""
