"""Adapts the number of a CPU's threads to the steps' measured times.

A step has hundreds of parallel operations, and each waits for its slowest thread. Where another process or
virtual machine shares the cores, that thread is often not running, and fewer threads are several times
faster. Nothing tells a process this reliably, so now and then it tries another count on a step like the last.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean, median

import torch

from .batch import HostBatch

_KEPT_STEPS, _FEWEST_STEPS = 8, 3  # of one size, that a trial is compared with
_TRIAL_STEPS = 6  # that another count must stay ahead for
_SLOWDOWN = 1.5  # times the usual, which starts a trial of fewer threads at once
_CLEARLY = 0.9  # Fewer threads must win by more than a step's time varies by chance.
_NEAR = 1.25  # A count that loses by less may be on the way to a better one.
# After a trial that wasted a second, steps run this long before the next in that direction.
_PAUSE_FACTORS = {-1: 300, +1: 30}
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0
_SCORES_PER_TOKEN = 1024  # of attention, that take about as long as a token's products


def step_work(batch: HostBatch) -> int:
    """In tokens. It counts attention too, or a long prompt's later steps would pass for a slowdown."""
    counts = batch.spans.counts
    own = int(counts.sum() + counts @ (batch.spans.end_keys / _SCORES_PER_TOKEN))
    return own + (step_work(batch.encoder) if batch.encoder else 0)


class Threads:
    """Call `choose` before each step and `record` after it, or run it inside `adapting`."""

    def __init__(self, most: int) -> None:
        # The counts to choose from. One less than all leaves a core to a single busy neighbour.
        self._counts = sorted(
            {max(1, most - 1), *(most >> halvings for halvings in range(most.bit_length()))}
        )
        self._settled = len(self._counts) - 1  # an index of them, as is `_rival`
        self._rival = self._settled
        self._trial: list[tuple[float, float]] = []  # its steps' seconds, and what the settled count takes
        self._pauses = {-1: 0.0, +1: 0.0}  # the seconds of steps before fewer, or more, threads are tried
        self._recent: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT_STEPS))  # by size
        self._usual: dict[int, float] = {}
        self._size = 0
        self._trying = False

    @contextmanager
    def adapting(self, work: int) -> Iterator[None]:
        if (count := self.choose(work)) != torch.get_num_threads():
            torch.set_num_threads(count)
        began = time.perf_counter()
        yield
        self.record(time.perf_counter() - began)

    def choose(self, work: int) -> int:
        self._size = round(4 * math.log2(max(1, work)))  # Steps within a fifth of each other are alike.
        for direction, pause in self._pauses.items():
            if pause <= 0 and self._rival == self._settled and self._exists(self._settled + direction):
                self._rival += direction
        self._trying = self._rival != self._settled and len(self._recent[self._size]) >= _FEWEST_STEPS
        return self._counts[self._rival if self._trying else self._settled]

    def record(self, seconds: float) -> None:
        recent = self._recent[self._size]
        if self._trying:
            self._judge(seconds, recent)
            return
        recent.append(seconds)
        self._pauses = {direction: pause - seconds for direction, pause in self._pauses.items()}
        mean = fmean(recent)
        self._usual[self._size] = min(mean, self._usual.get(self._size, mean))
        if mean > _SLOWDOWN * self._usual[self._size]:
            self._usual[self._size], self._pauses[-1] = mean, 0

    def _judge(self, seconds: float, recent: deque[float]) -> None:
        self._trial.append((seconds, fmean(recent)))
        taken, expected = map(sum, zip(*self._trial, strict=True))
        direction = 1 if self._rival > self._settled else -1
        if taken >= expected * (_CLEARLY if direction < 0 else 1):
            self._trial = []
            if taken < _NEAR * expected and self._exists(self._rival + direction):
                self._rival += direction
            else:
                self._rival = self._settled
                self._pause(direction, taken - expected)
        elif len(self._trial) == _TRIAL_STEPS:
            # By the median, so that a change that one slow step has caused is soon undone.
            self._pause(-direction, median(recent) - seconds)
            self._settled, self._trial, self._usual = self._rival, [], {self._size: seconds}
            self._recent.clear()

    def _pause(self, direction: int, wasted: float) -> None:
        self._pauses[direction] = min(
            max(_SHORTEST_PAUSE, _PAUSE_FACTORS[direction] * wasted), _LONGEST_PAUSE
        )

    def _exists(self, index: int) -> bool:
        return 0 <= index < len(self._counts)
