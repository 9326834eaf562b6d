"""Spreads a step's messages over the turns of the relay's loop, so an Abort need not wait for them all."""

import asyncio
from collections import deque

_LEAST_PER_TURN, _SHARE_PER_TURN = 2, 1 / 16
_PAUSE_SECONDS = 0.004  # about what an Abort takes


class Writes:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._paused_until = float("-inf")

    def give_way(self) -> None:
        """Starts no write for a moment. However many ask, writes get half of the time."""
        if (now := self._loop.time()) >= self._paused_until + _PAUSE_SECONDS:
            self._paused_until = now + _PAUSE_SECONDS

    def turn(self) -> asyncio.Future[None]:
        if not self._waiting:
            self._loop.call_soon(self._start_some)
        self._waiting.append(turn := self._loop.create_future())
        return turn

    def _start_some(self) -> None:
        waiting, pause = len(self._waiting), self._paused_until - self._loop.time()
        count = 0 if pause > 0 else max(_LEAST_PER_TURN, int(waiting * _SHARE_PER_TURN))
        for _ in range(min(waiting, count)):
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
        if self._waiting:
            self._loop.call_later(max(0, pause), self._start_some)
