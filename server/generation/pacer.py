"""Bounds the rate of stream messages, each of which takes the GIL from the scheduler thread."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

MESSAGES_PER_SECOND = 4000
_LARGEST_BURST = 256
_RETRY_SECONDS = 0.02


class Pacer:
    """Streams with something to send queue here, and are woken in turn as the rate allows.

    Under light load the queue empties at every step. Under heavy load every step wakes an equal share of it,
    and tokens merge while their stream waits.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.queue: deque[Callable[[], None]] = deque()
        self._clock = clock
        self._credit = 0.0
        self._credited_at = clock()
        self._retry: asyncio.TimerHandle | None = None

    def release(self) -> None:
        now = self._clock()
        self._credit = min(self._credit + (now - self._credited_at) * MESSAGES_PER_SECOND, _LARGEST_BURST)
        self._credited_at = now
        count = min(int(self._credit), len(self.queue))
        self._credit -= count
        for _ in range(count):
            self.queue.popleft()()

        # The next step may be a long one, and those left in the queue should not wait for it.
        if self._retry is not None:
            self._retry.cancel()
        self._retry = (
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.release) if self.queue else None
        )
