"""Predicts how far the running requests will grow, so that admission can ask whether one more fits."""

from collections import deque
from collections.abc import Collection
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ..cache.cache import Cache
from .step import Sequence

_GOLDEN = (5**0.5 - 1) / 2
_FIRST_GUESS = 256  # tokens still to come, for an answer that has outlasted every recent one
_RECOMPUTED_SHARE = 0.005
_GAIN = 2  # slots of headroom for each token lost to preemption


class OutputLengths:
    """Guesses how much longer answers will run, from how long recent ones were."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=512)
        self._sorted: NDArray[np.int64] | None = None

    def record(self, sequence: Sequence) -> None:
        if sequence.request.stop_ids and len(sequence.tokens) > sequence.prompt_length:
            self._recent.append(len(sequence.tokens) - sequence.prompt_length)
            self._sorted = None

    def remaining(self, sequences: Collection[Sequence], unfinished: int) -> NDArray[np.int64]:
        """Short answers end first, so those still `unfinished` count as longer than all that have ended."""
        if self._sorted is None:
            self._sorted = np.array(sorted(self._recent), np.int64)
        rows = (
            (s.known - s.prompt_length, s.limit - s.known, s.arrival, len(s.request.stop_ids))
            for s in sequences
        )
        generated, allowed, arrival, stop_ids = np.fromiter(chain(*rows), np.int64).reshape(-1, 4).T
        # Each sequence keeps to one quantile of the recent answers that ran longer than it has so far.
        # The quantiles are spread evenly, so the batch's guesses have the spread of real lengths.
        shorter = np.searchsorted(self._sorted, generated, side="right")
        longer = len(self._sorted) + unfinished - shorter
        pick = np.minimum(shorter + (arrival * _GOLDEN % 1 * longer).astype(np.int64), len(self._sorted))
        guess = np.append(self._sorted, 0)[pick] - generated
        guess = np.where(guess > 0, guess, np.maximum(generated, _FIRST_GUESS))
        # Without stop ids, the limit is the length.
        return np.maximum(1, np.where(stop_ids > 0, np.minimum(guess, allowed), allowed))


class Headroom:
    """Slots that admission leaves unplanned, because answers outrun their guesses.

    Preemptions raise it and useful work lowers it, so it settles where a fixed share is computed twice.
    """

    def __init__(self, pool_size: int) -> None:
        self.slots = 0.0
        self._most = pool_size / 2

    def update(self, computed: int = 0, preempted: int = 0) -> None:
        change = _GAIN * (preempted - _RECOMPUTED_SHARE * computed)
        self.slots = min(max(self.slots + change, 0), self._most)


class Forecast:
    """How the running requests will grow, as newcomers join them within one plan."""

    def __init__(self, running: Collection[Sequence], cache: Cache, lengths: OutputLengths) -> None:
        self._cache = cache
        self._guesses = lengths
        self._unfinished = len(running) + 1
        # A newcomer's match adds to these, but was counted as private.
        self._shared_slots = cache.shared_slots
        self._columns = self._describe(running)

    def add(self, newcomer: Sequence, headroom: float) -> bool:
        """Takes a sequence that already holds its cached prefix. Returns whether all fit, as one does."""
        self._columns = np.hstack((self._columns, self._describe([newcomer])))
        lengths, shared, remaining = self._columns
        shared_slots = min(self._shared_slots, int(shared.sum()))  # not all that run need be here
        return len(lengths) == 1 or self._cache.can_finish(lengths, shared, remaining, shared_slots, headroom)

    def drop_last(self) -> None:
        self._columns = self._columns[:, :-1]

    def _describe(self, sequences: Collection[Sequence]) -> NDArray[np.int64]:
        cache, lengths = self._cache, [s.known for s in sequences]
        shared = [cache.shared_tokens(s) for s in sequences] if cache.shared_slots else [0] * len(lengths)
        return np.array([lengths, shared, self._guesses.remaining(sequences, self._unfinished)], np.int64)
