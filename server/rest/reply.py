"""Writes a response: one JSON value, or a stream of server-sent events."""

import asyncio
import time
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

SILENCE_SECONDS = 10.0  # Proxies and clients give up on a connection that stays silent.

_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}

# JSON leaves these as they are, and readers that use Python's splitlines, such as httpx, end a line there.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


class Reply:
    """Several tasks may send events: each is written whole."""

    def __init__(self, send: Send) -> None:
        self.headers: dict[str, str] = {}
        self.status: int | None = None  # once it has been sent
        self.events = 0  # sent so far
        self._send = send
        self._last_sent: float | None = None  # while a stream is open

    async def json(self, body: bytes, status: int = 200) -> None:
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body))})
        await self._send({"type": "http.response.body", "body": body})

    async def open_stream(self) -> None:
        await self._start(200, _EVENT_HEADERS)
        self._last_sent = time.monotonic()

    async def event(self, data: bytes, prefix: bytes = b"data: ") -> None:
        if not data.isascii():
            for character, escape in _LINE_BREAKS.items():
                data = data.replace(character, escape)
        self.events += 1
        await self._write(prefix + data)

    async def named_event(self, event: dict[str, Any]) -> None:
        await self.event(to_json(event), b"event: %b\ndata: " % event["type"].encode())

    async def keep_alive(self, ping: bytes) -> None:
        """Runs beside the answer until it is cancelled, and breaks each long silence of an open stream."""
        while True:
            silence = 0 if self._last_sent is None else time.monotonic() - self._last_sent
            if silence < SILENCE_SECONDS:
                await asyncio.sleep(SILENCE_SECONDS - silence)
            else:
                await self._write(ping)

    async def close_stream(self) -> None:
        self._last_sent = None
        await self._send({"type": "http.response.body"})

    async def _write(self, lines: bytes) -> None:
        self._last_sent = time.monotonic()
        await self._send({"type": "http.response.body", "body": lines + b"\n\n", "more_body": True})

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self.status = status
        encoded = [(name.encode(), value.encode()) for name, value in (self.headers | headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
