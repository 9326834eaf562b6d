"""How much of the engine has been in use, summed over time."""

import time

from ..engine.request import Load


class Workload:
    def __init__(self) -> None:
        self._utilization = 0.0
        self._since = time.monotonic()
        self._before = 0.0

    def update(self, load: Load, max_running: int) -> None:
        """Utilization is that of the rows or the slots, whichever are fuller. A queue takes it above 1."""
        self._before, self._since = self.seconds(), time.monotonic()
        fullest = max(load.running / max_running, 1 - load.free_slots / max(1, load.total_slots))
        self._utilization = fullest + load.waiting / max_running

    def seconds(self) -> float:
        """Grows by one in each second of full use."""
        return self._before + self._utilization * (time.monotonic() - self._since)
