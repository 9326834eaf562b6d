"""Sends stream messages in the time that the scheduler thread can spare, as each takes the GIL from it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

# Streams get this many even from a scheduler thread that never waits.
_LEAST_MESSAGES_PER_SECOND = 3000
_LARGEST_BURST = 32
# An Abort or a new call takes several turns of the loop, and waits in each for that turn's messages. But a
# burst of new calls lengthens every turn, so a long queue must still empty in a bounded number of them.
_MESSAGES_PER_TURN, _MOST_TURNS = 4, 64
_RETRY_SECONDS = 0.005
# A call's start and end cost the loop about as much as this many messages, so streams make room for a burst.
_MESSAGES_PER_ARRIVAL = 10
_STREAMS_LEAST_SHARE = 0.25


class Pacer:
    """Streams with something to send queue here, and are woken in turn.

    Under light load the queue empties at every step. Under heavy load tokens merge while their stream waits.
    """

    def __init__(self, working: Callable[[], bool], clock: Callable[[], float] = time.monotonic) -> None:
        """`working` tells whether the scheduler thread has anything to do but wait."""
        self.queue: deque[Callable[[], None]] = deque()
        self.arrivals = 0  # new calls since the last release
        self._working = working
        self._clock = clock
        self._credit = 0.0  # messages that need not wait for the scheduler thread
        self._credited_at = clock()
        self._next: asyncio.Handle | None = None

    def release(self) -> None:
        """Call it for each report, which is what the scheduler thread sends before it waits."""
        now = self._clock()
        earned = (now - self._credited_at) * _LEAST_MESSAGES_PER_SECOND
        earned = max(earned - self.arrivals * _MESSAGES_PER_ARRIVAL, earned * _STREAMS_LEAST_SHARE)
        self._credit = min(self._credit + earned, _LARGEST_BURST)
        self._credited_at, self.arrivals = now, 0
        if self._next is not None:
            self._next.cancel()
        self._wake_some()

    def _wake_some(self) -> None:
        wanted = min(len(self.queue), max(_MESSAGES_PER_TURN, len(self.queue) // _MOST_TURNS))
        count = min(wanted, int(self._credit)) if self._working() else wanted
        self._credit = max(0, self._credit - count)
        for _ in range(count):
            self.queue.popleft()()
        if not self.queue:
            self._next = None
        elif count == wanted:
            self._next = asyncio.get_running_loop().call_soon(self._wake_some)
        else:  # Its work may take long, as on a CPU, and those left should not wait for it.
            self._next = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.release)
