"""Reads the OTEL_* variables that say what is on, and clears the others of what the SDK would fail on."""

import logging
import os
import re
from collections.abc import Container
from importlib.metadata import entry_points
from typing import Literal

from opentelemetry.propagators.textmap import TextMapPropagator

log = logging.getLogger(__name__)

_OTLP = "OTEL_EXPORTER_OTLP_(TRACES_|METRICS_)?"
_COUNTS = r"OTEL_(BSP_\w+|METRIC_EXPORT_\w+)"
_LIMITS = r"OTEL_\w+_(COUNT|LENGTH)_LIMIT"


def drop_unknown_values() -> None:
    """The specification asks for a warning and the default, where the SDK often raises an exception."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        given = _get(name)
        known = _known_part(name, given.lower())
        if known is not None and known != given.lower().replace(" ", ""):
            outcome = f"Using {known}" if known else "Ignoring it"
            log.warning("%s is %r, which is not supported. %s", name, given, outcome)
        if known == "" or not given:  # An empty variable counts as unset.
            del os.environ[name]
        elif known is not None:
            os.environ[name] = known
    # No compression is the default, and the gRPC exporter does not know its name.
    common = os.environ.pop("OTEL_EXPORTER_OTLP_COMPRESSION", "none")
    for name in (f"OTEL_EXPORTER_OTLP_{signal}_COMPRESSION" for signal in ("TRACES", "METRICS")):
        if os.environ.setdefault(name, common) == "none":
            del os.environ[name]


def _known_part(name: str, value: str) -> str | None:
    """None for a variable that is free text, or that the SDK checks by itself."""

    def listed(known: Container[str]) -> str:
        return ",".join(word for word in map(str.strip, value.split(",")) if word in known)

    def fitting(pattern: str) -> str:
        return value if re.fullmatch(pattern, value, re.ASCII) else ""

    if re.fullmatch("OTEL_(TRACES|METRICS)_EXPORTER", name):
        return listed(("otlp", "none"))
    if name == "OTEL_PROPAGATORS":
        return listed({"none", *entry_points(group="opentelemetry_propagator").names})
    if name == "OTEL_SDK_DISABLED":
        return fitting("true|false")
    if re.fullmatch(f"{_OTLP}PROTOCOL", name):  # A collector takes both encodings at one address.
        return "http/protobuf" if value == "http/json" else fitting("grpc|http/protobuf")
    if re.fullmatch(f"{_OTLP}COMPRESSION", name):
        return fitting("gzip|none")
    if re.fullmatch(f"{_OTLP}TIMEOUT", name):
        return fitting(r"\d+(\.\d+)?")
    if re.fullmatch(_COUNTS, name):
        return fitting(r"0*[1-9]\d*")
    return fitting(r"\d+") if re.fullmatch(_LIMITS, name) else None


def otlp_protocol(signal: Literal["TRACES", "METRICS"]) -> str | None:
    """None if this signal is not exported. Unlike the SDK, it never dials a collector that nobody named."""
    exporter = _get(f"OTEL_{signal}_EXPORTER").lower()
    if _get("OTEL_SDK_DISABLED").lower() == "true" or "none" in exporter:
        return None
    if not (exporter or _otlp(signal, "ENDPOINT")):
        return None
    return _otlp(signal, "PROTOCOL") or "grpc"


def propagator() -> TextMapPropagator:
    # These would log each malformed header, in the caller's own words.
    for name in ("opentelemetry.trace", "opentelemetry.baggage", "opentelemetry.propagators"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if _get("OTEL_PROPAGATORS"):
        from opentelemetry import propagate

        return propagate.get_global_textmap()

    from opentelemetry.propagators.b3 import B3MultiFormat  # which reads the single header too
    from opentelemetry.propagators.composite import CompositePropagator
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return CompositePropagator([B3MultiFormat(), TraceContextTextMapPropagator()])  # the last one wins


def _otlp(signal: str, setting: str) -> str:
    return _get(f"OTEL_EXPORTER_OTLP_{signal}_{setting}") or _get(f"OTEL_EXPORTER_OTLP_{setting}")


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()
