"""The server's end of the relay: it starts that process, and runs a task for each call that it hears of."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from ...children import Child
from ...errors import server_fault
from ..statuses import of_error
from .link import Event, Link, Listen, Status

log = logging.getLogger(__name__)

_PROGRAM = f"{__package__}.program"
_EXIT_SECONDS = 5.0  # beyond the grace, for a relay that is stuck
_HEARTBEAT_SECONDS, _MOST_UNANSWERED = 1.0, 60
# Waiting for each message would wake the loop twice for it. But a slow reader must hold its stream back.
_POSTS, _POST_BYTES = 3, 512


class Context:
    """One call. It has at most one read or write under way, and begins none after an interrupted one."""

    def __init__(
        self, link: Link, call: int, metadata: list[tuple[str, str]], peer: str, deadline: float | None
    ) -> None:
        self.metadata = metadata  # without binary values
        self.peer = unquote(peer).removeprefix("ipv4:").removeprefix("ipv6:")
        self.headers_sent = False
        self._link, self._call, self._deadline = link, call, deadline
        self._loop = asyncio.get_running_loop()
        self._posts = 0  # since the last write
        self._reply: asyncio.Future[Any] | None = None

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def read(self) -> Awaitable[bytes | None]:
        """None if the call has no more requests, or has ended."""
        self._link.send(Event.READ, self._call)
        return self._expect_reply()

    def send_headers(self, *pairs: tuple[str, str]) -> None:
        self.headers_sent = True
        self._link.send(Event.HEADERS, self._call, pairs)

    def write(self, data: bytes) -> Awaitable[None]:
        """Done once the caller's window has taken it."""
        self.headers_sent, self._posts = True, 0
        self._link.send(Event.WRITE, self._call, data)
        return self._expect_reply()

    def post(self, data: bytes) -> bool:
        """Sends a small message that another will follow, without waiting. False if it takes a `write`."""
        if len(data) > _POST_BYTES or self._posts == _POSTS:
            return False
        self.headers_sent, self._posts = True, self._posts + 1
        self._link.send(Event.POST, self._call, data)
        return True

    async def written(self) -> None:
        """Waits again for a write that was interrupted."""
        if self._reply is not None:
            await self._expect_reply()

    def on_reply(self, content: Any) -> None:
        reply, self._reply = self._reply, None
        if reply is not None and not reply.done():
            reply.set_result(content)

    def _expect_reply(self) -> asyncio.Future[Any]:
        self._reply = self._loop.create_future()
        return self._reply


# Its task is cancelled when its caller cancels, disconnects or passes the deadline.
Method = Callable[[Context], Awaitable[Status]]


class Calls:
    def __init__(
        self, methods: Mapping[str, Method], unknown: Method, on_loss: Callable[[str], None]
    ) -> None:
        self._methods = {**methods, "": unknown}
        self._on_loss = on_loss
        self._live: dict[int, tuple[Context, asyncio.Task[None]]] = {}
        self._port: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self._stopping = False
        self._unanswered = 0  # heartbeats

    async def start(self, listen: Listen) -> int | None:
        """Returns the port, or None if the address cannot be taken."""
        self._child = Child(_PROGRAM)
        self._link = await Link.over(self._child.connection)
        self._link.send(Event.LISTEN, content=tuple(listen))
        self._listening = asyncio.create_task(self._listen())
        return await self._port

    async def stop(self, grace: float) -> None:
        self._stopping = True
        self._link.send(Event.STOP, content=grace)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._listening, grace + _EXIT_SECONDS)

    async def _listen(self) -> None:
        watching = asyncio.create_task(self._kill_if_hung())
        try:
            await self._link.listen(self._on_event)
        finally:
            watching.cancel()
            self._link.close()
            self._child.process.kill()
            code = await asyncio.to_thread(self._child.process.wait)
            reason = f"the process that speaks gRPC has exited, with code {code}"
            if not self._port.done():
                self._port.set_exception(RuntimeError(reason))
            elif not self._stopping:
                self._on_loss(reason)
            for _, task in self._live.values():
                task.cancel()

    async def _kill_if_hung(self) -> None:
        """It counts heartbeats, not seconds, so that a machine that was paused is not taken for hung."""
        await asyncio.wait([self._port])  # Its program may be slow to come from disk.
        while self._unanswered < _MOST_UNANSWERED:
            self._unanswered += 1
            self._link.send(Event.HEARTBEAT)
            await asyncio.sleep(_HEARTBEAT_SECONDS)
        log.error(
            "The process that speaks gRPC is hung: it has left %d heartbeats unanswered", self._unanswered
        )
        self._child.process.kill()

    def _on_event(self, event: int, call: int, content: Any) -> None:
        if (live := self._live.get(call)) is not None:
            if event == Event.CLOSED:
                del self._live[call]
                live[1].cancel()
            else:
                live[0].on_reply(content)
        elif event == Event.OPEN:
            context = Context(self._link, call, *content[1:])
            self._live[call] = context, asyncio.create_task(self._answer(content[0], call, context))
        elif event == Event.LISTENING:
            self._port.set_result(content)
        elif event == Event.HEARTBEAT:
            self._unanswered = 0

    async def _answer(self, method: str, call: int, context: Context) -> None:
        try:
            status = await self._methods[method](context)
        except Exception:
            log.exception("Cannot answer %s", method)
            status = of_error(server_fault())
        self._link.send(Event.END, call, tuple(status))
