"""Writes a response: one JSON value, or a stream of server-sent events."""

from starlette.types import Send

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
        self._send = send

    async def json(self, body: bytes, status: int = 200) -> None:
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body))})
        await self._send({"type": "http.response.body", "body": body})

    async def open_stream(self) -> None:
        await self._start(200, _EVENT_HEADERS)

    async def event(self, data: bytes, prefix: bytes = b"data: ") -> None:
        if not data.isascii():
            for character, escape in _LINE_BREAKS.items():
                data = data.replace(character, escape)
        await self._send({"type": "http.response.body", "body": prefix + data + b"\n\n", "more_body": True})

    async def close_stream(self) -> None:
        await self._send({"type": "http.response.body"})

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self.status = status
        encoded = [(name.encode(), value.encode()) for name, value in (self.headers | headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
