"""Turns each call into a log line, metrics and spans. It imports the SDK only for what is switched on."""

import asyncio
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context

from ..errors import StartupError
from . import environment, logs
from .record import Levels, Record
from .span_pipe import SpanPipe

if TYPE_CHECKING:
    from .metrics import Metrics

_BATCH_SECONDS = 0.1  # The SDK records calls in a row twice as fast as one at a time.
_PROXY_ID_LENGTH = 256
_FLUSH_SECONDS = 2.0  # all that a dead collector can add to a shutdown


class Telemetry:
    """Until it is started, it only logs."""

    PROMETHEUS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, model: str) -> None:
        self._model = model
        self._extract: Callable[[Mapping[str, str]], Context] = lambda _: Context()
        self._metrics: Metrics | None = None
        self._spans: SpanPipe | None = None
        self._batch: list[Record] = []
        self._scheme = "http"

    async def start(self, levels: Callable[[], Levels], scheme: str | None, log_format: str) -> None:
        """`scheme` is that of the HTTP port, if there is one. Prometheus can then read metrics there."""
        environment.drop_unknown_values()
        self._scheme, prometheus = scheme or self._scheme, scheme is not None
        self._extract = environment.propagator().extract
        for_traces, for_metrics = environment.otlp_protocol("TRACES"), environment.otlp_protocol("METRICS")
        instance = str(uuid.uuid4())
        if for_traces:
            self._spans = SpanPipe(self._model, instance, for_traces, log_format)
            await self._spans.open()
        if for_metrics or prometheus:
            from .metrics import Metrics

            try:
                self._metrics = Metrics(self._model, instance, levels, for_metrics, prometheus)
            except (ValueError, OSError) as error:
                raise StartupError(
                    f"Cannot export metrics: {error!r}. Check the OTEL_* variables."
                ) from error

    async def stop(self) -> None:
        self._pass_on()
        spans, self._spans = self._spans, None
        flushes = [spans.close(_FLUSH_SECONDS)] if spans else []
        if self._metrics is not None:
            # A daemon, so that the process can leave it waiting for the collector.
            closer = threading.Thread(target=self._metrics.close, name="last metrics", daemon=True)
            closer.start()
            flushes.append(asyncio.to_thread(closer.join, _FLUSH_SECONDS))
        await asyncio.gather(*flushes)

    @contextmanager
    def observe(self, name: str, headers: Mapping[str, str], peer: str = "") -> Iterator[Record]:
        """Wraps one call. Its transport and the generator fill in the record."""
        record = Record(name, time.monotonic(), scheme=self._scheme, peer=peer)
        record.proxy_id = headers.get("x-request-id", "")[:_PROXY_ID_LENGTH]
        caller = trace.get_current_span(self._extract(headers)).get_span_context()
        if caller.is_valid:
            record.trace_id = caller.trace_id
            record.parent = (caller.span_id, int(caller.trace_flags), caller.trace_state.to_header())
        elif self._spans is not None:
            record.trace_id = random.getrandbits(128)
        try:
            yield record
        except BaseException as error:
            if record.code == "OK":
                record.fail("INTERNAL" if isinstance(error, Exception) else "CANCELLED")
            raise
        finally:
            record.seconds = time.monotonic() - record.started
            logs.log_call(record)
            if self._metrics or self._spans:
                if not self._batch:
                    asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._pass_on)
                self._batch.append(record)

    def add_abort(self, seconds: float) -> None:
        if self._metrics is not None:
            self._metrics.add_abort(seconds)

    async def prometheus(self) -> bytes:
        self._pass_on()
        return await asyncio.to_thread(self._metrics.prometheus) if self._metrics else b""

    def _pass_on(self) -> None:
        batch, self._batch = self._batch, []
        if self._metrics is not None:
            for record in batch:
                self._metrics.add_call(record)
        if self._spans is not None and batch:
            self._spans.send(batch)
