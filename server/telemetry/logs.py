"""The log's two formats, and the line that each call leaves in it."""

import atexit
import json
import logging
import re
import sys
import textwrap
from datetime import UTC, datetime
from typing import Any

from ..errors import StartupError, summarize
from .record import Generation, Record
from .stderr import Stderr

log = logging.getLogger("slotline.calls")

_PLAIN = re.compile(r"[\w./:-]+", re.ASCII)


def configure(log_format: str, prefix: str = "") -> None:
    def add_prefix(record: logging.LogRecord) -> bool:
        record.msg = f"{prefix}{record.msg}"
        return True

    sys.stderr = Stderr()  # for libraries' own handlers and progress bars too
    atexit.register(drain)
    handler = logging.StreamHandler()
    if prefix:
        handler.addFilter(add_prefix)
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("slotline").setLevel(logging.INFO)
    logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)  # each lost batch, not each retry


def drain() -> None:
    """Call it before `os._exit`."""
    if isinstance(sys.stderr, Stderr):
        sys.stderr.drain()


def lost_lines() -> int:
    return sys.stderr.lost_lines if isinstance(sys.stderr, Stderr) else 0


def show_tracebacks(shown: bool) -> None:
    """Without them, an exception takes one line. Python's development mode always shows them."""
    for handler in logging.root.handlers:
        (handler.removeFilter if shown or sys.flags.dev_mode else handler.addFilter)(_shorten)


def _shorten(record: logging.LogRecord) -> bool:
    if record.exc_info and (error := record.exc_info[1]):
        if not isinstance(error, StartupError):  # whose words are the message already
            record.msg, record.args = f"{record.getMessage()}: {summarize(error)}", None
        record.exc_info = None
    return True


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        for name, value in getattr(record, "fields", {}).items():
            # Quoted, so that a caller's id can pass for neither another field nor another line.
            plain = not isinstance(value, str) or _PLAIN.fullmatch(value)
            line += f" {name}={value if plain else json.dumps(value)}"
        return line

    def formatException(self, ei: Any) -> str:
        """Indented, so that nothing in an exception's message can pass for a line of the log."""
        return textwrap.indent(super().formatException(ei), "  ")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def log_call(record: Record) -> None:
    """One line, or one for each generation if the call had several."""
    if not log.isEnabledFor(logging.INFO):
        return
    fields: dict[str, object] = {"method": record.name, "code": record.code}
    if record.http_status is not None:
        fields["http_status"] = record.http_status
    if record.bad_field:
        fields["field"] = record.bad_field[:100]
    if record.caller:
        fields["caller"] = record.caller
    if record.peer:
        fields["peer"] = record.peer
    if record.proxy_id:
        fields["x_request_id"] = record.proxy_id
    if record.trace_id:
        fields["trace_id"] = f"{record.trace_id:032x}"
    if record.request_id:
        fields["request_id"] = record.request_id
    fields["total_ms"] = _milliseconds(record.seconds)
    for details in [_details(record, generation) for generation in record.generations] or [{}]:
        log.info("call", extra={"fields": fields | details})


def _details(record: Record, generation: Generation) -> dict[str, object]:
    details: dict[str, object] = {"request_id": generation.request_id}
    details["queued_ms"] = _milliseconds(generation.queued)
    if generation.first_token is not None:
        details["first_token_ms"] = _milliseconds(generation.first_token)
    return details | {
        "outcome": record.outcome(generation),
        "prompt_tokens": generation.prompt_tokens,
        "cached_prompt_tokens": generation.cached_prompt_tokens,
        "generated_tokens": generation.generated_tokens,
        "preemptions": len(generation.preempted),
    }


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
