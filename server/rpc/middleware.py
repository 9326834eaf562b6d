"""What every call goes through: its caller is identified, its request is read, it is observed and counted,
and its error becomes a status.

Every method is registered as a stream in both directions, which is the same on the wire. Otherwise grpc would
read and parse the request before the key is checked, and send the response after the call has been logged.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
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
from .statuses import Context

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
        self.headers_sent: asyncio.Future[None] | None = None
        self._context = context

    async def send_headers(self, *pairs: tuple[str, str]) -> None:
        """grpc can never end a call whose task was cancelled in the middle of sending these."""
        self.headers_sent = asyncio.ensure_future(self._context.send_initial_metadata(pairs))
        # It fails if the caller has gone, and then nobody is left to await it.
        self.headers_sent.add_done_callback(lambda sent: sent.cancelled() or sent.exception())
        await asyncio.shield(self.headers_sent)

    async def send(self, response: Message) -> None:
        if self.headers_sent is None:
            await self.send_headers()
        data = response.SerializeToString()
        self.hold.begin_send(len(data))
        await self._context.write(data)
        self.hold.end_send()


# It returns its one response, or sends a stream's itself.
Handler = Callable[[Any, Exchange], Awaitable[Message | None]]


class Middleware:
    def __init__(self, generator: Generator, security: Security) -> None:
        self._telemetry = generator.telemetry
        self._ledger = generator.ledger
        self._pacer = generator.pacer
        self._security = security
        self._load_reports = load_reports.LoadReports(generator)

    def serve(self, service: ServiceDescriptor, servicer: object) -> dict[str, Any]:
        """The service's methods, as far as the servicer has handlers of their names."""
        methods: dict[str, Any] = {}
        for method in service.methods:
            if handler := getattr(servicer, method.name, None):
                kind = message_factory.GetMessageClass(method.input_type)
                answer = partial(self._answer, f"{service.full_name}/{method.name}", kind, handler)
                methods[method.name] = grpc.stream_stream_rpc_method_handler(answer)
        return methods

    async def refuse_unknown(self, _: object, context: Context) -> None:
        with self._telemetry.observe("_OTHER", dict(_text_metadata(context)), _peer(context)) as record:
            record.fail("UNIMPLEMENTED")
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "there is no such method")

    async def _answer(
        self, method: str, kind: type[Message], handler: Handler, _: object, context: Context
    ) -> None:
        """grpc keeps this frame until a collection, so only `_handle` may hold the request."""
        if method.endswith("/Abort"):
            self._pacer.give_way()
        pairs = _text_metadata(context)
        headers, error = dict(pairs), None
        with self._telemetry.observe(method, headers, _peer(context)) as record:
            exchange = Exchange(context, headers, Hold(self._ledger), record)
            try:
                self._security.check_origin(headers.get("origin"))  # A gRPC-Web proxy passes it on.
                exchange.caller = self._security.identify(pairs)
                record.caller = exchange.caller.name
                async with exchange.hold:
                    await _handle(kind, handler, exchange, context)
            except CallError as refusal:
                forget_frames(error := refusal)
            except asyncio.CancelledError:
                record.fail(_why_gone(context, record))
                raise
            except grpc.aio.InternalError:  # a write that lost the race with the cancellation
                record.fail(_why_gone(context, record))
                raise asyncio.CancelledError from None
            except EOFError:  # It was cancelled, by its caller or for its size, or else it sent nothing.
                record.fail(_why_gone(context, record))
                statuses.set_no_request(context)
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
            if record.request_id and exchange.headers_sent is None:
                trailers.append((ID_HEADER, record.request_id))
            with self._ledger.stranded(exchange.hold.sending):  # The status can only follow that message.
                if exchange.headers_sent is not None:
                    await asyncio.wait([exchange.headers_sent])
                await statuses.abort(context, error, trailers)
        context.set_trailing_metadata(tuple(trailers))


async def _handle(kind: type[Message], handler: Handler, exchange: Exchange, context: Context) -> None:
    request = await parsing.parse(await receive(context, exchange.hold), kind, exchange.hold)
    exchange.hold.begin_answer()
    if (response := await handler(request, exchange)) is not None:
        await exchange.send(response)


def _text_metadata(context: Context) -> list[tuple[str, str]]:
    return [(key, value) for key, value in context.invocation_metadata() or () if isinstance(value, str)]


def _peer(context: Context) -> str:
    return unquote(context.peer()).removeprefix("ipv4:").removeprefix("ipv6:")


def _why_gone(context: Context, record: Record) -> str:
    left = context.time_remaining()
    slack = _DEADLINE_SLACK_SECONDS + _DEADLINE_SLACK_SHARE * (time.monotonic() - record.started)
    return "DEADLINE_EXCEEDED" if left is not None and left < slack else "CANCELLED"
