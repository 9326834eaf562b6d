"""The uvicorn server, on the event loop that serves gRPC too."""

import asyncio
import socket
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import uvicorn

from .. import limits
from ..errors import StartupError
from ..generation.generator import Generator
from ..security import Security
from .app import build_app
from .connection import KEEP_ALIVE_SECONDS, Connection

_GRACE_SECONDS = 1.0  # for the last responses to leave
# What the kernel may hold unsent. With its default of megabytes, a slow reader would look like a dead one.
_KERNEL_UNSENT_BYTES = 128 << 10


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # They belong to the process, which drains both transports.

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                cast(Connection, connection).enforce_deadlines(now)
        return await super().on_tick(counter)


class HttpListener:
    _serving: asyncio.Task[None]  # set by `start`

    def __init__(self, generator: Generator, security: Security) -> None:
        tls = security.tls.context() if security.tls else None
        protocol: Any = partial(Connection, generator.telemetry, {}, limits.connections())
        config = uvicorn.Config(
            build_app(generator, security),
            ssl_context_factory=None if tls is None else lambda *_: tls,
            http=protocol,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="error",
        )
        self._server = _Server(config)

    async def start(self, address: str) -> str:
        """Returns the address, with the port that the system chose if it was 0."""
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 1 << 16):
            raise StartupError(f"--http {address} must be HOST:PORT, such as 0.0.0.0:8000.")
        try:
            listening = socket.create_server(
                (host.strip("[]"), int(port)),
                family=socket.AF_INET6 if ":" in host else socket.AF_INET,
                dualstack_ipv6=":" in host,
            )
        except OSError as error:
            raise StartupError(
                f"Cannot listen on {address}: it is in use, or is not an address that this process may take. "
                "Stop the other server, or choose another address with --http."
            ) from error
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES)
        self._serving = asyncio.create_task(self._server.serve([listening]))
        return f"{host}:{listening.getsockname()[1]}"

    async def stop(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=_GRACE_SECONDS)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()  # Its peer has stopped reading, or never finished its request.
        await self._serving
