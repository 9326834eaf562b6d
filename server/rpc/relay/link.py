"""What the server and its relay say to each other, over a socket that neither ever waits to write to."""

import asyncio
import marshal
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Final, NamedTuple

_SIZE_BYTES = 8


class Event:
    """Each is sent with a call's number, and with what its comment names. marshal would take no Enum."""

    # The server says:
    LISTEN: Final = 0  # of no call: a Listen
    READ: Final = 1
    HEADERS: Final = 2  # the metadata
    WRITE: Final = 3  # a response's bytes
    POST: Final = 4  # the same, with no WRITTEN in reply
    END: Final = 5  # a Status
    STOP: Final = 6  # of no call: the seconds that live calls are given
    # The relay says:
    LISTENING: Final = 7  # of no call: the port, or None if the address cannot be taken
    OPEN: Final = 8  # the method, or "" if there is none such; the metadata; the peer; the deadline
    REQUEST: Final = 9  # its bytes, or None if there are no more
    WRITTEN: Final = 10
    CLOSED: Final = 11  # The server has ended the call, or its caller has left.
    # The server says it, and the relay repeats it:
    HEARTBEAT: Final = 12  # of no call


class Listen(NamedTuple):
    address: str
    options: list[tuple[str, int]]
    methods: list[str]  # each as SERVICE/METHOD
    urgent: str  # the method that other calls' messages give way to
    tls: tuple[bytes, bytes, bytes | None] | None  # in PEM: the key, its chain, and the clients' authorities


class Status(NamedTuple):
    code: str = "OK"
    details: str = ""
    trailers: tuple[tuple[str, str | bytes], ...] = ()


class Link:
    """The events of one turn of the loop leave together, for one system call at each end."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._loop = asyncio.get_running_loop()
        self._unsent: list[tuple[int, int, object]] = []

    @classmethod
    async def over(cls, connection: Connection) -> "Link":
        """Takes the connection over."""
        with connection:
            own = socket.socket(fileno=os.dup(connection.fileno()))
        return cls(*await asyncio.open_unix_connection(sock=own))

    def send(self, event: int, call: int = -1, content: object = None) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append((event, call, content))

    async def drain(self) -> None:
        """Returns once little that was sent is still in this process."""
        self._flush()
        with suppress(ConnectionError):  # `listen` returns then.
            await self._writer.drain()

    async def listen(self, handle: Callable[[int, int, Any], None]) -> None:
        """Returns when the other end has gone."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                await self._receive(handle)

    def close(self) -> None:
        self._writer.transport.abort()

    async def _receive(self, handle: Callable[[int, int, Any], None]) -> None:
        size = int.from_bytes(await self._reader.readexactly(_SIZE_BYTES))
        for event, call, content in marshal.loads(await self._reader.readexactly(size)):
            handle(event, call, content)

    def _flush(self) -> None:
        events, self._unsent = self._unsent, []
        if events and not self._writer.is_closing():
            data = marshal.dumps(events)
            self._writer.writelines((len(data).to_bytes(_SIZE_BYTES), data))
