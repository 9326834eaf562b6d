"""What every call goes through: its caller is identified, it is observed, and its error becomes a status."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import grpc

from ..errors import CallError, server_fault
from ..generation.generator import Generator
from ..security import Caller, Security
from ..telemetry.record import Record
from . import load_reports, statuses
from .statuses import Context

log = logging.getLogger(__name__)

# A caller hangs up at its own deadline, and the server's copy of that deadline is a little later.
_DEADLINE_SLACK_SECONDS = 0.05
_REPLICA_FAULTS = ("RESOURCE_EXHAUSTED", "UNAVAILABLE", "INTERNAL")


class Envelope(NamedTuple):
    """What a handler is given beside its request."""

    caller: Caller
    headers: dict[str, str]
    record: Record


class Middleware:
    def __init__(self, generator: Generator, security: Security) -> None:
        self._telemetry = generator.telemetry
        self._security = security
        self._load_reports = load_reports.LoadReports(generator)

    @asynccontextmanager
    async def answer(self, method: str, context: Context) -> AsyncIterator[Envelope]:
        pairs = [(key, value) for key, value in context.invocation_metadata() or () if isinstance(value, str)]
        headers, error = dict(pairs), None
        with self._telemetry.observe(method, headers) as record:
            try:
                self._security.check_origin(headers.get("origin"))  # A gRPC-Web proxy passes it on.
                yield Envelope(self._security.identify(pairs), headers, record)
            except CallError as refusal:
                error = refusal
            except asyncio.CancelledError:
                record.fail(_why_gone(context))
                raise
            except grpc.aio.InternalError:  # a write that lost the race with the cancellation
                record.fail(_why_gone(context))
                raise asyncio.CancelledError from None
            except Exception:
                log.exception("Cannot answer %s", method)
                error = server_fault()
            if error is not None:
                record.fail(error.code.name, error.field)

        trailers: list[tuple[str, str | bytes]] = []
        if record.generates:  # Cheap calls would make a replica look faster than it is.
            report = self._load_reports.after_call(failed=record.code in _REPLICA_FAULTS)
            trailers.append((load_reports.TRAILER, report))
        if error is not None:
            await statuses.abort(context, error, trailers)
        context.set_trailing_metadata(tuple(trailers))


def _why_gone(context: Context) -> str:
    left = context.time_remaining()
    return "DEADLINE_EXCEEDED" if left is not None and left < _DEADLINE_SLACK_SECONDS else "CANCELLED"
