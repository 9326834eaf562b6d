"""Tells a hung device from a slow one, by what this device has shown that it can do."""

import asyncio
from collections.abc import Callable

_TICK_SECONDS = 1.0
_LEAST_TICKS = 60
_FIRST_TICKS = 600  # before any step has been timed, and while the weights may still be coming from disk
_SLOWEST_STEP_TIMES = 10


class Watchdog:
    """It counts its own ticks, not the clock's, so that a process that was paused is not taken for hung."""

    def __init__(self) -> None:
        self._patience = _FIRST_TICKS
        self._step: float | None = None
        self._ticks = 0  # spent in that step

    def calibrate(self, token_seconds: float, step_tokens: int) -> None:
        """Even the largest step should beat computing its tokens one at a time."""
        self._patience = max(_LEAST_TICKS, round(token_seconds * step_tokens / _TICK_SECONDS))

    def is_hung(self, step: float | None) -> bool:
        """Takes one tick. `step` differs from one step to the next, and is None while the engine is idle."""
        if step is not None and step == self._step:
            self._ticks += 1
        else:
            self._patience = max(self._patience, self._ticks * _SLOWEST_STEP_TIMES)
            self._step, self._ticks = step, 0
        return self._ticks >= self._patience

    async def watch(self, step: Callable[[], float | None], fail: Callable[[str], None]) -> None:
        while not self.is_hung(step()):  # noqa: ASYNC110 - a hang sends no event
            await asyncio.sleep(_TICK_SECONDS)
        fail(f"the device is hung: a step has not finished in {self._ticks * _TICK_SECONDS:g} s")
