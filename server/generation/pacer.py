"""Bounds the rate of stream messages, each of which takes the GIL from the scheduler thread."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

MESSAGES_PER_SECOND = 4000
# When the device waits for the scheduler thread, streams get more tokens in fewer messages. The rate is at
# its least once the thread is late for this share of steps.
_LEAST_MESSAGES_PER_SECOND = 1500
_WORST_LATENESS = 0.25
_LARGEST_BURST = 256
# An Abort or a new call takes several turns of the loop, and waits in each for that turn's messages.
_MESSAGES_PER_TURN = 4
_RETRY_SECONDS = 0.005
# A call's start and end cost the loop about as much as this many messages. grpc accepts one call per turn of
# the loop, so a burst of them gets in quickly only if the streams make room.
_MESSAGES_PER_ARRIVAL = 10
_STREAMS_LEAST_SHARE = 0.25


class Pacer:
    """Streams with something to send queue here, and are woken in turn as the rate allows.

    Under light load the queue empties at every step. Under heavy load every step wakes an equal share of it,
    and tokens merge while their stream waits.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.queue: deque[Callable[[], None]] = deque()
        self.arrivals = 0  # new calls since the last release
        self.lateness = 0.0  # the engine's
        self._clock = clock
        self._credit = 0.0
        self._credited_at = clock()
        self._next: asyncio.Handle | None = None

    def release(self) -> None:
        now = self._clock()
        cut = min(1, self.lateness / _WORST_LATENESS) * (MESSAGES_PER_SECOND - _LEAST_MESSAGES_PER_SECOND)
        earned = (now - self._credited_at) * (MESSAGES_PER_SECOND - cut)
        earned = max(earned - self.arrivals * _MESSAGES_PER_ARRIVAL, earned * _STREAMS_LEAST_SHARE)
        self._credit = min(self._credit + earned, _LARGEST_BURST)
        self._credited_at, self.arrivals = now, 0
        if self._next is not None:
            self._next.cancel()
        self._wake_some()

    def _wake_some(self) -> None:
        count = min(int(self._credit), len(self.queue), _MESSAGES_PER_TURN)
        self._credit -= count
        for _ in range(count):
            self.queue.popleft()()
        if not self.queue:
            self._next = None
        elif self._credit >= 1:
            self._next = asyncio.get_running_loop().call_soon(self._wake_some)
        else:  # The next step may be a long one, and those left should not wait for it.
            self._next = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.release)
