"""Writes a response: one JSON value, or a stream of server-sent events."""

import asyncio
import time
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

from ..generation.ledger import Hold

SILENCE_SECONDS = 10.0  # Proxies and clients give up on a connection that stays silent.
_PIECE_BYTES = 64 << 10  # A large body leaves in pieces, so that a reader's progress shows.

_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}

# JSON leaves these as they are, and readers that use Python's splitlines, such as httpx, end a line there.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


class Reply:
    """Several tasks may send events: each is written whole."""

    def __init__(self, send: Send, hold: Hold) -> None:
        self.headers: dict[str, str] = {}
        self.status: int | None = None  # once it has been sent
        self.events = 0  # sent so far
        self._send = send
        self._hold = hold
        self._turn = asyncio.Lock()
        self._last_sent: float | None = None  # while a stream is open

    @property
    def broken(self) -> bool:
        """Whether no error can follow: it is not a stream, or its reader was dropped for taking nothing."""
        stalled = self._hold.dropped and self._hold.sending > 0
        return self.status is not None and (self._last_sent is None or stalled)

    async def json(self, body: bytes, status: int = 200) -> None:
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body))})
        if len(body) <= _PIECE_BYTES:
            return await self._send({"type": "http.response.body", "body": body})
        self._hold.count_answer(len(body))
        for start in range(0, len(body), _PIECE_BYTES):
            await self._send_piece(body[start : start + _PIECE_BYTES])
        await self._send_piece(b"", more=False)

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
        await self._send_piece(b"", more=False)

    async def _write(self, lines: bytes) -> None:
        self._last_sent = time.monotonic()
        await self._send_piece(lines + b"\n\n")

    async def _send_piece(self, piece: bytes, more: bool = True) -> None:
        """It waits until the piece before it has left."""
        async with self._turn:
            self._hold.begin_send(len(piece) or 1)
            await self._send({"type": "http.response.body", "body": piece, "more_body": more})
            self._hold.end_send()

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self.status = status
        encoded = [(name.encode(), value.encode()) for name, value in (self.headers | headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
