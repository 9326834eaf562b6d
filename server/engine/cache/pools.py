"""The slots of each kind of memory."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .allocation import Allocation

Counts = NDArray[np.int64]


class PoolSizes(NamedTuple):
    slots: int
    window_slots: int = 0
    states: int = 0


class SlotPool:
    """A stack, so that the slots freed last are used again first and untouched memory stays untouched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = array("i", range(size - 1, -1, -1))

    def __len__(self) -> int:
        return len(self._free)

    def take(self, count: int) -> array[int]:
        rest = len(self._free) - count
        assert rest >= 0, "the scheduler planned more slots than the pool has"
        slots = self._free[rest:]
        del self._free[rest:]
        slots.reverse()
        return slots

    def give(self, slots: array[int]) -> None:
        self._free.extend(slots[::-1])


def peak(held: Counts, remaining: Counts) -> int:
    """When the k-th longest-running request ends, the k still alive have each grown by its remainder."""
    order = np.argsort(-remaining)
    return int((held[order].cumsum() + np.arange(1, len(order) + 1) * remaining[order]).max())


class RollingPool:
    """Memory of which a request keeps only the last `keep` slots. Snapshots share those, so they are counted.

    Slots fall behind at the next plan, and not before: a step must not write what it also reads.
    """

    def __init__(self, size: int, keep: int) -> None:
        self.size, self.keep = size, keep
        self.free = SlotPool(size)
        self.room = size  # what running requests do not hold, were none of it shared; snapshots give way
        self._holders = np.zeros(size, np.int32)

    def held_by(self, request: Allocation) -> array[int]:
        raise NotImplementedError

    def affordable(self, request: Allocation, tokens: int) -> tuple[int, int]:
        """How many of so many tokens there is room to compute, and the new slots that they take."""
        raise NotImplementedError

    def owed(self, requests: Collection[Allocation], chunk: int) -> int:
        """The further slots that let each compute its known tokens: one at a time, or in chunks this long."""
        raise NotImplementedError

    def peak(self, lengths: Counts, remaining: Counts, headroom: float) -> int:
        """The slots that requests of these lengths need, as they grow by about so much."""
        raise NotImplementedError

    def last(self, request: Allocation) -> array[int]:
        held = self.held_by(request)
        return held[max(0, len(held) - self.keep) :]

    def take(self, count: int) -> array[int]:
        slots = self.free.take(count)
        self._holders[slots] = 1
        self.room -= count
        return slots

    def share(self, slots: array[int]) -> None:
        self._holders[slots] += 1

    def unshare(self, slots: array[int]) -> None:
        distinct, times = np.unique(np.asarray(slots), return_counts=True)
        self._holders[distinct] -= times
        self.free.give(array("i", distinct[self._holders[distinct] == 0].tobytes()))

    def resume(self, request: Allocation, slots: array[int]) -> None:
        self.share(slots)
        self.held_by(request).extend(slots)
        self.room -= len(slots)

    def take_back(self, request: Allocation, count: int) -> None:
        """Its newest slots."""
        if count:
            held = self.held_by(request)
            self.unshare(held[-count:])
            del held[-count:]
            self.room += count

    def trim(self, requests: Collection[Allocation], keep: int) -> None:
        behind = array("i")
        for held in map(self.held_by, requests):
            if (extra := len(held) - keep) > 0:
                behind += held[:extra]
                del held[:extra]
        if behind:
            self.unshare(behind)
            self.room += len(behind)


class WindowPool(RollingPool):
    def __init__(self, size: int, window: int, step_tokens: int) -> None:
        super().__init__(size, keep=window - 1)
        self._window = window
        self._spare = min(step_tokens, size // 8)  # a chunk holds more than a window while it is computed

    def held_by(self, request: Allocation) -> array[int]:
        return request.window

    def affordable(self, request: Allocation, tokens: int) -> tuple[int, int]:
        tokens = max(0, min(tokens, self.room))
        return tokens, tokens

    def owed(self, requests: Collection[Allocation], chunk: int) -> int:
        return chunk + sum(min(self._window, request.known) - len(request.window) for request in requests)

    def peak(self, lengths: Counts, remaining: Counts, headroom: float) -> int:
        guessed = int(np.minimum(lengths + remaining, self._window).sum())
        likely = min(guessed, peak(lengths, remaining)) + int(headroom)
        return min(likely, len(lengths) * self._window) + self._spare


class StatePool(RollingPool):
    """A state is updated where it lies, unless it is shared: then the step writes its result to a new one."""

    def __init__(self, size: int) -> None:
        super().__init__(size, keep=1)

    def held_by(self, request: Allocation) -> array[int]:
        return request.states

    def affordable(self, request: Allocation, tokens: int) -> tuple[int, int]:
        if request.states and self._holders[request.states[0]] == 1:
            return tokens, 0
        return (tokens, 1) if self.room > 0 else (0, 0)

    def owed(self, requests: Collection[Allocation], chunk: int) -> int:
        return 0

    def peak(self, lengths: Counts, remaining: Counts, headroom: float) -> int:
        # One lets a request move off a shared state. Without the others, the snapshots that newcomers leave
        # would push out that of their system prompt.
        return len(lengths) + 1 + self.size // 8
