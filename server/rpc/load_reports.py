"""ORCA load reports, from which a balancer weighs a replica as calls per second over utilization."""

import math
import time
from collections.abc import Callable

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message

from ..generation.generator import Generator

TRAILER = "endpoint-load-metrics-bin"
_MEMORY_SECONDS = 10.0
_LEAST = 1e-6  # balancers ignore a report whose rate or utilization is zero

# The numbers of the fields that we set in xds.data.orca.v3.OrcaLoadReport. All are doubles.
_FIELDS = {
    "cpu_utilization": 1,
    "mem_utilization": 2,
    "rps_fractional": 6,
    "eps": 7,
    "application_utilization": 9,
}


def _report_class() -> Callable[..., Message]:
    """xds-protos has this class, but installing it overwrites files of opentelemetry-proto and
    googleapis-common-protos with its own versions."""
    file = descriptor_pb2.FileDescriptorProto(name="orca_load_report.proto")
    message = file.message_type.add(name="OrcaLoadReport")
    for name, number in _FIELDS.items():
        message.field.add(name=name, number=number, type=descriptor_pb2.FieldDescriptorProto.TYPE_DOUBLE)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())[message.name]


_OrcaLoadReport = _report_class()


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
        return _OrcaLoadReport(
            cpu_utilization=min(utilization, 1),  # all that older balancers read
            mem_utilization=(load.total_slots - load.free_slots) / max(1, load.total_slots),
            rps_fractional=max(self._calls, _LEAST),
            eps=self._errors,
            application_utilization=utilization,
        ).SerializeToString()
