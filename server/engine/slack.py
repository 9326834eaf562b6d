"""How far the scheduler thread keeps ahead of the device. It reads no clock."""

from collections import deque

_RECENT_STEPS = 16
_SHARE = 2 / 3  # the rest is for a launch that has to fight the loop for the GIL
# Less is not worth another report. More could leave the device idle for long, if a step is suddenly short.
_LEAST_SECONDS, _MOST_SECONDS = 0.002, 0.008


class Slack:
    def __init__(self) -> None:
        self._spare = deque([0.0], maxlen=_RECENT_STEPS)  # seconds in which the thread had nothing to do
        self._spent = 0.0

    def affordable(self) -> float:
        """How long the next launch can be put off."""
        seconds = _SHARE * min(self._spare)
        return min(seconds, _MOST_SECONDS) if seconds >= _LEAST_SECONDS else 0.0

    def spend(self, seconds: float) -> None:
        self._spent += seconds

    def record(self, late: bool, waited: float) -> None:
        """A step has finished: `late` if that was before the thread came to wait for it."""
        self._spare.append(0.0 if late else self._spent + waited)
        self._spent = 0.0
