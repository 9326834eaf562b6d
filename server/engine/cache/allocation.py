"""One request's tokens, and the memory that it holds for them."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from ...models.memory import Adapter, Picture
from .prefix_tree import Node

_slots = partial(array, "i")


@dataclass(eq=False, slots=True, kw_only=True)
class Allocation:
    tokens: array[int]  # the prompt, and the output that has been read back; a picture's are negative
    prompt_length: int  # with the start token that follows an encoder's prompt
    encoded: int  # how many leading tokens belong to an encoder
    known: int  # len(tokens), plus sampled tokens that are still on the device
    salt: str
    adapter: Adapter | None = None
    pictures: tuple[tuple[int, Picture], ...] = ()
    trusts_cache: bool = True  # unless a cached prefix may once have given it NaN
    spoiled: bool = False  # its logits were NaN, so nothing of it may stay cached

    # The cache sets the rest, when the request starts and each time that it starts again.
    node: Node = field(init=False)  # the tree owns slots[: node.depth]; the rest are private
    rope_offset: int = 0  # where its RoPE table begins
    matched: int = 0  # leading tokens whose KV slots others have written
    computed: int = 0  # tokens computed or scheduled; below `matched` while it catches up from a snapshot
    slots: array[int] = field(default_factory=_slots)  # in the KV pool, by position
    window: array[int] = field(default_factory=_slots)  # in the window pool, for the last computed tokens
    states: array[int] = field(default_factory=_slots)  # a step reads the first; the last is the newest
    stops: list[int] = field(default_factory=list)  # the depths at which it has yet to leave snapshots
    snapshot_depth: int = 0  # of the last snapshot that it started from or left
    adapter_slot: int = -1
    loads_adapter: bool = False  # its first step must bring the adapter to that slot
    awaits: Self | None = None  # the running request for whose work its last match had to wait
