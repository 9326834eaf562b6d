"""Writes a response: one JSON value, or a stream of server-sent events."""

from starlette.types import Send

_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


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
        await self._send({"type": "http.response.body", "body": prefix + data + b"\n\n", "more_body": True})

    async def close_stream(self) -> None:
        await self._send({"type": "http.response.body"})

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self.status = status
        encoded = [(name.encode(), value.encode()) for name, value in (self.headers | headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
