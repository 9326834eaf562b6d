"""The memory that a model needs for each request. engine/cache/ owns it, so this file imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from ..kernels.interface import Heads, Ints


@dataclass(frozen=True)
class KeysAndValues:
    """One layer's KV cache: a slot for each token."""

    heads: "Heads"
    window: int = 0  # it reads only this many of the last tokens; 0 is all
    whole_pictures: bool = False  # within a picture, a token also reads those after it
    planes: ClassVar[int] = 2  # of its tensor: keys, then values


@dataclass(frozen=True)
class Latents(KeysAndValues):
    """A slot holds one vector, which serves as both key and value."""

    planes: ClassVar[int] = 1


@dataclass(frozen=True)
class State:
    """One layer's recurrent state, which has the same size however long the request is."""

    recurrence: tuple[int, ...]  # its shape, in float32
    convolution: tuple[int, ...]  # the shape of the last inputs, in the model's dtype


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter on the host. While requests use it, it takes one of the device's adapter slots."""

    digest: bytes  # of its content
    words: "Ints"  # as checkpoints/adapters.py packs it


@dataclass(frozen=True, eq=False)
class Picture:
    """An image, or one tile of it, ready for the encoder. It becomes a run of tokens."""

    digest: bytes  # of its content
    inputs: Mapping[str, Any]  # the encoder's tensors, on the host
    tokens: int
    columns: int = 0  # if set, its tokens are rows of so many, and have RoPE positions for both directions
    filler: int = 0  # the id that the model is given for them

    @property
    def saved_positions(self) -> int:
        """With rows and columns, it takes only as many RoPE positions as its longer side has."""
        return self.tokens - max(self.columns, self.tokens // self.columns) if self.columns else 0


@dataclass(frozen=True)
class Memory:
    layers: tuple[KeysAndValues | State, ...] = ()
    # If set, an encoder fills the prompt's slots, and the answer starts from this token. An encoder reads
    # both ways, so the prompt is computed in one step, and no other prompt can use a part of it.
    start_token: int | None = None
    # The model is only an encoder: a prompt is computed in one step, and its slots are scratch for that step.
    bidirectional: bool = False
    # If set, longer requests turn their keys by a second RoPE table, which begins at this row.
    short_length: int = 0

    @cached_property
    def window(self) -> int:
        """How far back the window pool keeps tokens. 0 if there is none, as when every layer has a window."""
        windows = [layer.window for layer in self.layers if isinstance(layer, KeysAndValues)]
        return 0 if all(windows) else max(windows)

    @cached_property
    def has_states(self) -> bool:
        return any(isinstance(layer, State) for layer in self.layers)

    @cached_property
    def whole_pictures(self) -> bool:
        return any(isinstance(layer, KeysAndValues) and layer.whole_pictures for layer in self.layers)

    @property
    def tables(self) -> int:
        """A row has a slot table for the KV pool, and one for the window pool."""
        return 2 if self.window else 1

    def table_of(self, layer: KeysAndValues) -> int:
        return 1 if self.window and layer.window else 0
