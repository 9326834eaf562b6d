"""The uvicorn server, on the event loop that serves gRPC too."""

import asyncio
import socket
from contextlib import AbstractContextManager, nullcontext

import uvicorn

from ..errors import StartupError
from ..generation.generator import Generator
from ..security import Security
from .app import build_app

_GRACE_SECONDS = 1.0  # for the last responses to leave
# Longer than proxies and clients keep an idle connection, so that none sends on one that is being closed.
_KEEP_ALIVE_SECONDS = 3660


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # They belong to the process, which drains both transports.


class HttpListener:
    _serving: asyncio.Task[None]  # set by `start`

    def __init__(self, generator: Generator, security: Security) -> None:
        tls = security.tls.context() if security.tls else None
        config = uvicorn.Config(
            build_app(generator, security),
            ssl_context_factory=None if tls is None else lambda *_: tls,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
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
        self._serving = asyncio.create_task(self._server.serve([listening]))
        return f"{host}:{listening.getsockname()[1]}"

    async def stop(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=_GRACE_SECONDS)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()  # Its peer has stopped reading, or never finished its request.
        await self._serving
