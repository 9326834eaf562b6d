"""What every call goes through: its caller is identified, its request is read, it is observed and counted,
and its error becomes a status."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from ..errors import CallError, forget_frames, server_fault
from ..generation.generator import Generator
from ..generation.ledger import Hold
from ..generation.query import ID_HEADER
from ..security import Caller, Security
from ..telemetry.record import Record
from . import load_reports, parsing, statuses
from .receiving import receive
from .relay.calls import Context, Method
from .relay.link import Status

log = logging.getLogger(__name__)

# A caller hangs up at its own deadline, and the server's copy of that deadline is later: by the time in
# transit, and by a share of the timeout, which grpc rounds up by 1%, or to one that it sent before, by 3%.
_DEADLINE_SLACK_SECONDS, _DEADLINE_SLACK_SHARE = 0.05, 0.04
_REPLICA_FAULTS = ("RESOURCE_EXHAUSTED", "UNAVAILABLE", "INTERNAL")


class Exchange:
    """What a handler is given beside its request."""

    caller: Caller  # once it is identified

    def __init__(self, context: Context, headers: dict[str, str], hold: Hold, record: Record) -> None:
        self.headers = headers
        self.hold = hold
        self.record = record
        self.send_headers = context.send_headers
        self._context = context

    async def send(self, response: Message, last: bool = True) -> None:
        data = response.SerializeToString()
        if not last and self._context.post(data):
            return
        self.hold.begin_send(len(data))
        await self._context.write(data)
        self.hold.end_send()


# It returns its one response, or sends a stream's itself.
Handler = Callable[[Any, Exchange], Awaitable[Message | None]]


class Middleware:
    def __init__(self, generator: Generator, security: Security) -> None:
        self._telemetry = generator.telemetry
        self._ledger = generator.ledger
        self._security = security
        self._load_reports = load_reports.LoadReports(generator)

    def serve(self, service: ServiceDescriptor, servicer: object) -> dict[str, Method]:
        """The service's methods, as far as the servicer has handlers of their names."""
        methods: dict[str, Method] = {}
        for method in service.methods:
            if handler := getattr(servicer, method.name, None):
                kind = message_factory.GetMessageClass(method.input_type)
                methods[method.name] = partial(
                    self._answer, f"{service.full_name}/{method.name}", kind, handler
                )
        return methods

    async def refuse_unknown(self, context: Context) -> Status:
        with self._telemetry.observe("_OTHER", dict(context.metadata), context.peer) as record:
            record.fail("UNIMPLEMENTED")
        return Status("UNIMPLEMENTED", "there is no such method")

    async def _answer(self, method: str, kind: type[Message], handler: Handler, context: Context) -> Status:
        headers, error = dict(context.metadata), None
        with self._telemetry.observe(method, headers, context.peer) as record:
            exchange = Exchange(context, headers, Hold(self._ledger), record)
            try:
                self._security.check_origin(headers.get("origin"))  # A gRPC-Web proxy passes it on.
                exchange.caller = self._security.identify(context.metadata)
                record.caller = exchange.caller.name
                async with exchange.hold:
                    await _handle(kind, handler, exchange, context)
            except CallError as refusal:
                forget_frames(error := refusal)
            except asyncio.CancelledError:
                record.fail(_why_gone(context, record))
                raise
            except EOFError:  # It was cancelled, by its caller or for its size, or else it sent nothing.
                record.fail(_why_gone(context, record))
                return statuses.NO_REQUEST
            except Exception:
                log.exception("Cannot answer %s", method)
                error = server_fault()
            if error is not None:
                record.fail(error.code.name, error.field)

        trailers: list[tuple[str, str | bytes]] = []
        if record.generates:  # Cheap calls would make a replica look faster than it is.
            report = self._load_reports.after_call(failed=record.code in _REPLICA_FAULTS)
            trailers.append((load_reports.TRAILER, report))
        if error is None:
            return Status(trailers=tuple(trailers))
        if record.request_id and not context.headers_sent:
            trailers.append((ID_HEADER, record.request_id))
        if exchange.hold.sending:
            with self._ledger.stranded(exchange.hold.sending):  # The status can only follow that message.
                await context.written()
        return statuses.of_error(error, *trailers)


async def _handle(kind: type[Message], handler: Handler, exchange: Exchange, context: Context) -> None:
    request = await parsing.parse(await receive(context, exchange.hold), kind, exchange.hold)
    exchange.hold.begin_answer()
    if (response := await handler(request, exchange)) is not None:
        await exchange.send(response)


def _why_gone(context: Context, record: Record) -> str:
    left = context.time_remaining()
    slack = _DEADLINE_SLACK_SECONDS + _DEADLINE_SLACK_SHARE * (time.monotonic() - record.started)
    return "DEADLINE_EXCEEDED" if left is not None and left < slack else "CANCELLED"
