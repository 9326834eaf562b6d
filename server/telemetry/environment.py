"""Reads the OTEL_* variables that say what is on. The SDK reads all the others."""

import logging
import os
from typing import Literal

from opentelemetry.propagators.textmap import TextMapPropagator

from ..errors import StartupError


def otlp_protocol(signal: Literal["TRACES", "METRICS"]) -> str | None:
    """None if this signal is not exported. Unlike the SDK, it never dials a collector that nobody named."""
    exporter = _get(f"OTEL_{signal}_EXPORTER").lower()
    if _get("OTEL_SDK_DISABLED").lower() == "true" or exporter == "none":
        return None
    if exporter not in ("", "otlp"):
        raise StartupError(
            f"OTEL_{signal}_EXPORTER is {exporter!r}; it must be otlp or none. Prometheus reads --http."
        )
    if not (exporter or _otlp(signal, "ENDPOINT")):
        return None
    protocol = _otlp(signal, "PROTOCOL") or "grpc"
    if protocol not in ("grpc", "http/protobuf"):
        raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; it must be grpc or http/protobuf.")
    return protocol


def propagator() -> TextMapPropagator:
    # These would log each malformed header, in the caller's own words.
    for name in ("opentelemetry.trace", "opentelemetry.baggage", "opentelemetry.propagators"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if _get("OTEL_PROPAGATORS"):
        try:
            from opentelemetry import propagate
        except ValueError as error:
            raise StartupError(f"OTEL_PROPAGATORS is wrong. {error}") from error
        return propagate.get_global_textmap()

    from opentelemetry.propagators.b3 import B3MultiFormat  # which reads the single header too
    from opentelemetry.propagators.composite import CompositePropagator
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return CompositePropagator([B3MultiFormat(), TraceContextTextMapPropagator()])  # the last one wins


def _otlp(signal: str, setting: str) -> str:
    return _get(f"OTEL_EXPORTER_OTLP_{signal}_{setting}") or _get(f"OTEL_EXPORTER_OTLP_{setting}")


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()
