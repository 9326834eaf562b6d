"""The ways in which callers behave on the HTTP port. Each speaks on a connection of its own."""

import asyncio
import json
import socket
from contextlib import closing

import httptools

from tests import rough
from tests.rough import CHAT, HEALTHZ, TEXT
from tests.soak import requests
from tests.soak.model import CONTEXT

_SERVED = {"200", "429"}
# As in callers.py. A slow or unread call is dropped if the calls around it outlast its time limit.
KINDS = {
    "http_unary": (7, _SERVED),
    "http_stream": (7, _SERVED),
    "http_leave": (3, {"left"}),
    "http_keyless": (4, {"401"}),
    "http_oversized": (3, {"400", "413", "429", "431", "closed"}),
    "http_slow": (2, _SERVED | {"408", "closed", "left"}),
    "http_unread": (0.3, _SERVED | {"closed", "left"}),
}

_OVERSIZED = [
    HEALTHZ + b"X: a\r\n" * 300,
    HEALTHZ + b"X: " + b"a" * 70_000,
    rough.head(TEXT, 1 << 30),
    rough.request(TEXT, {"prompt": "a" * (CONTEXT + 1)}),
    rough.request(TEXT, {"prompt": "a", "n": 257}),
]
_HUGE = [rough.request(TEXT, {"prompt": prompt}) for prompt in ("a" * (3 << 20), [[]] * 100_001)]


class HttpCallers:
    def __init__(self, address):
        host, port = address.split(":")
        self._address = (host, int(port))

    async def http_unary(self, chance):
        path, body = requests.http(chance)
        more = "Connection: Upgrade\r\nUpgrade: h2c\r\n" * (chance.random() < 0.2)
        status, content = await self._exchange(rough.request(path, body, more=more))
        if status == "200":
            answer = json.loads(content)
            assert len(answer["choices"]) == body["n"], "a choice was lost"
            assert answer["usage"]["completion_tokens"] == body["n"] * body["max_tokens"], "the wrong length"
        return status

    async def http_stream(self, chance):
        path, body = requests.http(chance)
        status, content = await self._exchange(rough.request(path, body | {"stream": True}))
        if status == "200":
            if b'"code":"resource_exhausted"' in content:  # A higher priority took its place in the queue.
                return "429"
            assert content.endswith(b"data: [DONE]\n\n"), "the stream was cut short"
            assert content.count(b'"finish_reason":"length"') == body["n"], "not one finish reason a choice"
        return status

    async def http_leave(self, chance):
        """It may have a second request in the pipeline."""
        body = {"prompt": "a", "max_tokens": CONTEXT - 1, "ignore_eos": True, "stream": chance.random() < 0.5}
        with closing(await self._open(rough.request(TEXT, body) * chance.randint(1, 2))):
            await asyncio.sleep(chance.uniform(0, 0.02))
        return "left"

    async def http_keyless(self, chance):
        data = (
            rough.head(CHAT, 1 << 24, key="") if chance.random() < 0.5 else rough.request(TEXT, {}, key="no")
        )
        return (await self._exchange(data))[0]

    async def http_oversized(self, chance):
        return (await self._exchange(chance.choice(_HUGE if chance.random() < 0.02 else _OVERSIZED)))[0]

    async def http_slow(self, chance):
        """It stops in its headers or its body. What it returns goes on once every other call has ended."""
        data = rough.request(*requests.http(chance))
        cut = chance.randrange(len(data))
        return self._wake(chance, await self._open(data[:cut]), data[cut:])

    async def http_unread(self, chance):
        body = rough.ECHOED | {"prompt": [5] * (CONTEXT - 100), "stream": chance.random() < 0.5}
        return self._wake(chance, await self._open(rough.request(TEXT, body), window=4096), b"")

    async def _wake(self, chance, connection, rest):
        with closing(connection):
            if chance.random() < 0.5:
                return "left"
            await _send(connection, rest)
            return (await _Response().read(connection))[0]

    async def _exchange(self, data):
        with closing(await self._open(data)) as connection:
            return await _Response().read(connection)

    async def _open(self, data, window=None):
        connection = socket.socket()
        if window:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        connection.connect(self._address)  # On loopback, the kernel accepts it at once.
        connection.setblocking(False)
        await _send(connection, data)
        return connection


async def _send(connection, data):
    try:
        await asyncio.get_running_loop().sock_sendall(connection, data)
    except ConnectionError:
        return  # The server's refusal may still be there to read.


class _Response:
    def __init__(self):
        self._pieces, self._whole = [], False
        self.on_body = self._pieces.append

    def on_message_complete(self):
        self._whole = True

    async def read(self, connection):
        parser = httptools.HttpResponseParser(self)
        while not self._whole:
            try:
                data = await asyncio.get_running_loop().sock_recv(connection, 1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                return "closed", b""
            parser.feed_data(data)
        return str(parser.get_status_code()), b"".join(self._pieces)
