"""What the engine needs from a model. Shapes are named as in kernels/interface.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from .memory import Memory


@dataclass(frozen=True)
class Dimensions:
    hidden_size: int
    vocab_size: int
    context_length: int  # the smaller of the model's own and the limit that it was loaded with


class KVCache(NamedTuple):
    """One attention layer's memory, as a step sees it."""

    cache: Tensor  # [planes, S, G, D]
    slots: Tensor  # [T] int32: where the step's keys and values go; -1 is nowhere
    plan: Any  # the kernels' own


class States(NamedTuple):
    """One recurrent layer's memory, as a step sees it."""

    recurrence: Tensor  # [states, ...] float32
    convolution: Tensor  # [states, ...]
    plan: Any  # the kernels' own: which state each span reads, and which it writes


class Pictures(NamedTuple):
    """The n tokens of a step that are parts of pictures."""

    places: Tensor  # [n] int64, in the batch
    rope_positions: Tensor  # [3, T] int64: of every token, by `DecoderSpec.rope_axes`
    features: Tensor | None  # [levels, n, hidden], of which the first is their embedding; only the leader's


@dataclass(frozen=True)
class Batch:
    """One step's tokens, flat. Rows past the real tokens are padding, and may turn into NaN."""

    tokens: Tensor  # [T] int32
    positions: Tensor  # [T] int32
    rope_positions: Tensor  # [T] int32: rows of the RoPE tables
    memory: Sequence[Any]  # for each of `Memory.layers`, the view of its kind
    cross_attention: Any = None  # an encoder-decoder's plan over each prompt's slots
    pause: Callable[[], None] = lambda: None  # call it before each layer: a CPU answers aborts then
    carried: dict[str, Tensor] = field(default_factory=dict)  # what a block leaves for later ones
    pictures: Pictures | None = None  # A step that has them is never captured.


class Model(Protocol):
    """Its methods are captured in CUDA graphs: they never read a tensor's values on the host."""

    @property
    def dimensions(self) -> Dimensions: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def memory(self) -> Memory: ...

    def forward(self, batch: Batch) -> Tensor:
        """Writes the batch's memory. Returns [T, hidden], not yet normed."""


@runtime_checkable
class LanguageModel(Model, Protocol):
    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Turns rows of `forward`'s result, [n, hidden], into logits. Fills and returns `out`, [n, V]."""


@runtime_checkable
class EncoderDecoder(LanguageModel, Protocol):
    """A row holds the prompt, then the start token, then the answer. `forward` sees only the last two."""

    def encode(self, batch: Batch) -> None:
        """Reads whole prompts, and fills their slots with each layer's cross-attention keys and values."""
