"""One HTTP connection: uvicorn's protocol, with the limits on size and time that it lacks.

uvicorn's other parser, h11, limits headers by itself. But it is pure Python, and one read of a body in tiny
chunks holds the event loop ninety times as long.
"""

import asyncio
import math
import time
from collections.abc import Iterable
from typing import Any

import httptools
from pydantic_core import to_json
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from .. import limits
from ..errors import Code
from ..telemetry.telemetry import Telemetry
from . import statuses
from .statuses import RouteError

# Longer than proxies and clients keep an idle connection, so that none sends on one that is being closed.
KEEP_ALIVE_SECONDS = 3660


class Connection(HttpToolsProtocol):
    """A route finds its socket's transport in `request.state.transport`."""

    def __init__(self, telemetry: Telemetry, spare: dict["Connection", None], most: int, **uvicorn: Any):
        """`spare` is shared: the connections that have no whole request to answer, the oldest first."""
        # The parser hands over a body's chunks without running any Python, as one read can hold 40,000.
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # type: ignore[assignment, method-assign]
        super().__init__(**uvicorn)
        self._telemetry = telemetry
        self._spare = spare
        self._most = most
        self._answering: RequestResponseCycle | None = None  # `cycle` is the last that was parsed
        self._receive_by = time.monotonic() + limits.ARRIVAL_SECONDS
        self._read_by = math.inf
        self._unparsed = 0  # bytes since the parser last finished a head, or a piece of a body
        self._pipelined = 0  # bytes that have come behind the request being answered
        self._without_upgrade = b""  # a head to parse again
        self._refusal: RouteError | None = None  # after which input is ignored

    def enforce_deadlines(self, now: float) -> None:
        if now > self._read_by or (now > self._receive_by and self.scope is None):  # It has said nothing.
            self.transport.abort()
        elif now > self._receive_by and self._refusal is None:
            problem = f"the request took too long: send its headers within {limits.ARRIVAL_SECONDS} seconds"
            problem += f", and its body at {limits.BODY_BYTES_PER_SECOND} bytes a second or more"
            self._refuse(RouteError(408, Code.INVALID_ARGUMENT, problem))

    # What the transport calls.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"transport": transport}
        transport.set_write_buffer_limits(1, 0)  # A send then waits until the one before it has left.
        self._spare[self] = None
        if len(self.connections) > self._most:
            oldest = next(iter(self._spare))
            del self._spare[oldest]
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._spare.pop(self, None)
        self._forget_pipeline()
        self._unset_keepalive_if_required()
        self._chunks.clear()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        self._read_by = time.monotonic() + limits.UNREAD_SECONDS
        super().pause_writing()

    def resume_writing(self) -> None:
        self._read_by = math.inf
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            return
        self._unparsed += len(data)
        try:
            self._parse(data)
            self._pass_on_body()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            invalid = RouteError(400, Code.INVALID_ARGUMENT, "the request is not valid HTTP/1.1")
            return self._refuse(self._refusal or invalid)
        self._pipelined = self._pipelined + len(data) if self.pipeline else 0
        if self._unparsed > limits.HEADER_BYTES:
            self._refuse(_large_headers())
        elif self._pipelined > limits.PIPELINED_BYTES:
            self._refuse(_long_pipeline())
        elif self.pipeline:
            self.flow.resume_reading()  # or it would not see its caller leave

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self._without_upgrade:
                    raise
                data, self._without_upgrade = self._without_upgrade + data[upgrade.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _pass_on_body(self) -> None:
        if not self._chunks:
            return
        body, self._unparsed = b"".join(self._chunks), 0
        self._chunks.clear()
        if self.cycle.response_complete:  # The rest of a refused body earns no time, and has one read a turn.
            self.flow.pause_reading()
            self.loop.call_soon(self.flow.resume_reading)
        else:
            earned = len(body) / limits.BODY_BYTES_PER_SECOND
            self._receive_by = min(self._receive_by + earned, time.monotonic() + limits.ARRIVAL_SECONDS)
            super().on_body(body)

    # What the parser calls. An exception stops it.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._unset_keepalive_if_required()
        self._receive_by = min(self._receive_by, time.monotonic() + limits.ARRIVAL_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == limits.HEADERS:
            self._refusal = _large_headers()
            raise ValueError
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > limits.HEADER_BYTES:
            self._refusal = _large_headers()
        elif len(self.pipeline) == limits.PIPELINED:
            self._refusal = _long_pipeline()
        if self._refusal is not None:
            raise ValueError
        self._unparsed = 0
        if not self.parser.should_upgrade():
            self._receive_by = time.monotonic() + limits.ARRIVAL_SECONDS
            super().on_headers_complete()
        elif any(name == b"upgrade" for name, _ in self.headers):
            # A server may decline, as Java's client and curl expect. The parser would then skip the body.
            version = self.parser.get_http_version().encode()
            start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
            self._without_upgrade = _head(start, (pair for pair in self.headers if pair[0] != b"upgrade"))

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._pass_on_body()
        self._receive_by = math.inf
        if not self.cycle.response_complete:
            self._spare.pop(self, None)
            super().on_message_complete()
        else:
            self.on_response_complete()  # Its time as an idle connection starts now.

    # What uvicorn calls.

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        if not self.pipeline and self in self.connections:
            self._spare[self] = None
            self.cycle.body = bytearray()
        super().on_response_complete()

    def _refuse(self, error: RouteError) -> None:
        """Closes the connection, after the answer to an earlier request if one is on its way."""
        self._refusal, answering = error, self._answering
        self._forget_pipeline()
        if answering is not None and not answering.response_complete and not answering.more_body:
            answering.keep_alive = False
            self.flow.resume_reading()
            return
        if answering is None or answering.scope is not self.scope:  # No route has it, to log it.
            with self._telemetry.observe("_OTHER *", {}) as record:
                record.fail(error.code.name)
                record.http_status = error.status
        if answering is None or answering.scope is not self.scope or not answering.response_started:
            body = to_json(statuses.describe(error, {}, {}))
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            head = _head(STATUS_LINE[error.status].rstrip(), [*headers, (b"connection", b"close")])
            self.transport.write(head + body)
        if answering is not None:
            answering.disconnected = True
        self.transport.close()

    def _forget_pipeline(self) -> None:
        """uvicorn tells only `cycle` of a disconnect."""
        if self._answering is not None:
            self.pipeline.clear()
            self.cycle = self._answering


def _head(start: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([start, *map(b": ".join, headers), b"", b""])


def _large_headers() -> RouteError:
    problem = f"the headers are over the limit of {limits.HEADERS} lines or {limits.HEADER_BYTES} bytes"
    return RouteError(431, Code.RESOURCE_EXHAUSTED, problem)


def _long_pipeline() -> RouteError:
    return RouteError(429, Code.RESOURCE_EXHAUSTED, "too many requests are pipelined")
