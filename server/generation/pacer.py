"""Sends stream messages in the time that the scheduler thread can spare, as each takes the GIL from it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

# Streams get this many even from a scheduler thread that never waits.
_LEAST_MESSAGES_PER_SECOND = 1500
_LARGEST_BURST = 8
# An Abort or a new call takes several turns of the loop, and waits in each for that turn's messages. But a
# burst of new calls lengthens every turn, so a long queue must still empty in a bounded number of them.
_MESSAGES_PER_TURN, _MOST_TURNS = 4, 64
_RETRY_SECONDS = 0.005


class Pacer:
    """Streams with something to send queue here, and are woken in turn.

    Under light load the queue empties at every step. Under heavy load tokens merge while their stream waits.
    """

    def __init__(self, launching: Callable[[], bool], clock: Callable[[], float] = time.monotonic) -> None:
        """`launching` tells whether the scheduler thread is preparing work for the device."""
        self.queue: deque[Callable[[], None]] = deque()
        self._launching = launching
        self._clock = clock
        self._credit = 0.0  # messages that need not wait for the scheduler thread
        self._credited_at = clock()
        self._next: asyncio.Handle | None = None

    def release(self) -> None:
        """Call it for each report, which is what the scheduler thread sends before it waits."""
        now = self._clock()
        earned = (now - self._credited_at) * _LEAST_MESSAGES_PER_SECOND
        self._credit, self._credited_at = min(self._credit + earned, _LARGEST_BURST), now
        if self._next is not None:
            self._next.cancel()
        self._wake_some()

    def _wake_some(self) -> None:
        wanted = min(len(self.queue), max(_MESSAGES_PER_TURN, len(self.queue) // _MOST_TURNS))
        count = min(wanted, int(self._credit)) if self._launching() else wanted
        self._credit = max(0, self._credit - count)
        for _ in range(count):
            self.queue.popleft()()
        if not self.queue:
            self._next = None
        elif count == wanted:
            self._next = asyncio.get_running_loop().call_soon(self._wake_some)
        else:  # A launch may take long, as with a picture, and those left should not wait for it.
            self._next = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.release)
