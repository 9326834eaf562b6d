"""Spreads a step's messages over the turns of the relay's loop, so an Abort need not wait for them all."""

import asyncio
from collections import deque
from collections.abc import Callable

_LEAST_PER_TURN, _SHARE_PER_TURN = 2, 1 / 16
_PAUSE_SECONDS = 0.003  # about what an Abort takes


class Writes:
    def __init__(self) -> None:
        self.urgent: set[int] = set()  # calls whose writes go first, and that slow the others while they last
        self._waiting: deque[Callable[[], None]] = deque()

    def add(self, call: int, start: Callable[[], None]) -> None:
        if call in self.urgent:
            start()
            return
        self._waiting.append(start)
        if len(self._waiting) == 1:
            self._plan_turn()

    def _plan_turn(self) -> None:
        asyncio.get_running_loop().call_later(_PAUSE_SECONDS if self.urgent else 0, self._start_some)

    def _start_some(self) -> None:
        waiting = len(self._waiting)
        for _ in range(min(waiting, max(_LEAST_PER_TURN, int(waiting * _SHARE_PER_TURN)))):
            self._waiting.popleft()()
        if self._waiting:
            self._plan_turn()
