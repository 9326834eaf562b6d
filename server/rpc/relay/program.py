"""The relay itself: a grpc.aio server whose calls do as they are told.

Every method is registered as a stream in both directions, which is the same on the wire. Otherwise grpc would
read the request before the key is checked, and send the response after the call has been logged.
"""

import asyncio
import gc
import os
import time
import types
from collections.abc import Coroutine, Generator
from functools import partial
from itertools import count
from typing import Any

import grpc
import uvloop

from ...children import connect_to_parent
from .link import Event, Link, Listen
from .writes import Writes

Context = grpc.aio.ServicerContext[Any, Any]

# The server hears of only so many new calls of a method at a time, so Health and Abort pass a flood.
_UNANSWERED_CALLS = 16
_LARGE_BYTES = 64 << 10
_SLOW_SECONDS = 0.01


class Relay(grpc.GenericRpcHandler):
    def __init__(self, link: Link) -> None:
        self._link = link
        self._numbers = count()
        self._orders: dict[int, asyncio.Queue[tuple[int, Any]]] = {}  # by call
        self._tasks: set[asyncio.Task[None]] = set()
        self._writes = Writes()
        self._unknown = self._handler("")
        self._large = asyncio.Lock()
        self._paused_until = 0.0  # by time.monotonic()

    def on_event(self, event: int, call: int, content: Any) -> None:
        if (orders := self._orders.get(call)) is not None:
            orders.put_nowait((event, content))
        elif event == Event.LISTEN:
            self._start(self._listen(Listen(*content)))
        elif event == Event.STOP:
            self._start(self._stop(content))
        elif event == Event.HEARTBEAT:
            self._link.send(Event.HEARTBEAT)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        """grpc asks this of a method that is not registered."""
        return self._unknown

    async def _listen(self, listen: Listen) -> None:
        self._server = server = grpc.aio.server(handlers=[self], options=listen.options)
        # A registered method has its own queue of new calls.
        for method in listen.methods:
            service, name = method.split("/")
            server.add_registered_method_handlers(
                service, {name: self._handler(method, method == listen.urgent)}
            )
        port: int | None
        try:
            port = _bind(server, listen)
            await server.start()
        except (RuntimeError, ValueError):
            port = None
        self._link.send(Event.LISTENING, content=port)

    async def _stop(self, grace: float) -> None:
        await self._server.stop(grace)
        self._link.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _handler(self, method: str, urgent: bool = False) -> Any:
        serve = partial(self._serve, method, urgent, asyncio.Semaphore(_UNANSWERED_CALLS))
        return grpc.stream_stream_rpc_method_handler(serve)

    async def _serve(
        self, method: str, urgent: bool, unanswered: asyncio.Semaphore, _: object, context: Context
    ) -> None:
        """grpc cancels this when the caller cancels, disconnects or passes its deadline."""
        call, link, left = next(self._numbers), self._link, context.time_remaining()
        deadline = None if left is None else time.monotonic() + left
        metadata = [(key, text) for key, text in context.invocation_metadata() or () if isinstance(text, str)]
        orders = self._orders[call] = asyncio.Queue()
        if urgent:
            self._writes.give_way()
        try:
            async with unanswered:
                link.send(Event.OPEN, call, (method, metadata, context.peer(), deadline))
                event, content = await orders.get()
            while event != Event.END:
                if event in (Event.WRITE, Event.POST):
                    if not urgent:
                        await self._writes.turn()
                    await context.write(content)
                    if event == Event.WRITE:
                        link.send(Event.WRITTEN, call)
                elif event == Event.HEADERS:
                    await context.send_initial_metadata(content)
                else:  # grpc never frees the message of a cancelled read. Left alone, one ends with its call.
                    self._start(self._read(call, context))
                event, content = await orders.get()
            code, details, trailers = content
            context.set_code(grpc.StatusCode[code])
            context.set_details(details)
            context.set_trailing_metadata(trailers)
        except grpc.aio.InternalError:  # a write that lost the race with the cancellation
            raise asyncio.CancelledError from None
        finally:
            content = None  # grpc keeps this frame until a collection.
            del self._orders[call]
            link.send(Event.CLOSED, call)

    async def _read(self, call: int, context: Context) -> None:
        try:
            data = await self._with_pauses(context.read())
        except grpc.aio.BaseError:  # The call was ended during a pause, before the read began.
            data = None
        if not isinstance(data, bytes):
            self._link.send(Event.REQUEST, call)
        elif len(data) <= _LARGE_BYTES:
            self._link.send(Event.REQUEST, call, data)
        else:
            async with self._large:  # one at a time, so that other calls' events go in between
                self._link.send(Event.REQUEST, call, data if call in self._orders else None)
                del data
                await self._link.drain()

    @types.coroutine
    def _with_pauses(self, read: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
        """Awaits a read. grpc copies a message on the loop as the read ends.

        That can take 50 ms, and many can fall due together. So after a slow one, all reads pause for as long.
        """
        awaited = None
        while True:
            resume = partial(read.send, None)
            try:
                if awaited is not None:
                    yield awaited
                while (pause := self._paused_until - time.monotonic()) > 0:
                    yield from asyncio.sleep(pause).__await__()
            except BaseException as error:
                resume = partial(read.throw, error)
            began = time.thread_time()
            try:
                awaited = resume()
            except StopIteration as end:
                return end.value
            finally:
                if (spent := time.thread_time() - began) > _SLOW_SECONDS:
                    self._paused_until = time.monotonic() + spent


def _bind(server: grpc.aio.Server, listen: Listen) -> int:
    if listen.tls is None:
        return server.add_insecure_port(listen.address)
    key, chain, authorities = listen.tls
    credentials = grpc.ssl_server_credentials([(key, chain)], authorities, authorities is not None)
    return server.add_secure_port(listen.address, credentials)


async def _run() -> None:
    link = await Link.over(connect_to_parent())
    await link.listen(Relay(link).on_event)
    os._exit(0)  # grpc's own shutdown would wait for the callers.


def main() -> None:
    gc.freeze()  # so that every collection is short
    uvloop.run(_run())


if __name__ == "__main__":
    main()
