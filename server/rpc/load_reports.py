"""ORCA load reports, from which a balancer weighs a replica as calls per second over utilization."""

import math
import struct
import time

from ..generation.generator import Generator

TRAILER = "endpoint-load-metrics-bin"
_MEMORY_SECONDS = 10.0
_LEAST = 1e-6  # balancers ignore a report whose rate or utilization is zero

# Field numbers in xds.data.orca.v3.OrcaLoadReport, which is too small a message to bring its package for.
_CPU_UTILIZATION, _MEM_UTILIZATION, _RPS_FRACTIONAL, _EPS, _APPLICATION_UTILIZATION = 1, 2, 6, 7, 9


class LoadReports:
    """The rates and the utilization are moving averages over one window, so that their ratio is steady."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._updated = time.monotonic()
        self._work = 0.0
        self._calls = self._errors = self._utilization = 0.0

    def after_call(self, failed: bool) -> bytes:
        now, work, load = time.monotonic(), self._generator.workload.seconds(), self._generator.load
        elapsed = max(now - self._updated, 1e-9)
        weight = -math.expm1(-elapsed / _MEMORY_SECONDS)
        self._calls += weight * (1 / elapsed - self._calls)
        self._errors += weight * (failed / elapsed - self._errors)
        self._utilization += weight * ((work - self._work) / elapsed - self._utilization)
        self._updated, self._work = now, work

        utilization = max(self._utilization, _LEAST)
        return b"".join(
            (
                _double(_CPU_UTILIZATION, min(utilization, 1)),  # all that older balancers read
                _double(_MEM_UTILIZATION, (load.total_slots - load.free_slots) / max(1, load.total_slots)),
                _double(_RPS_FRACTIONAL, max(self._calls, _LEAST)),
                _double(_EPS, self._errors),
                _double(_APPLICATION_UTILIZATION, utilization),
            )
        )


def _double(field: int, value: float) -> bytes:
    return struct.pack("<Bd", field << 3 | 1, value)  # wire type 1 is 64 bits
