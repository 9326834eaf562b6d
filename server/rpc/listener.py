"""The gRPC server: its options, its socket and the services on it."""

import asyncio
import socket
from contextlib import suppress

from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection

from .. import limits
from ..errors import StartupError
from ..generation.generator import Generator, State
from ..generation.ledger import Ledger
from ..security import Security, Tls, read_pem
from . import compression, embedding, inference, standard, tokenizer
from .middleware import Middleware
from .relay.calls import Calls
from .relay.link import Listen

_INFERENCE, _TOKENIZER = inference.SERVICE.full_name, tokenizer.SERVICE.full_name
_EMBEDDING = embedding.SERVICE.full_name
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    compression.OPTION,
    # By default, grpc drops calls once 1,000 wait for the event loop to accept them, or after 30 s.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.server_max_unrequested_time_in_server", 3600),
    ("grpc.server_handshake_timeout_ms", limits.ARRIVAL_SECONDS * 1000),
    # Further calls wait in their client. It bounds the messages that readers who were dropped leave behind.
    ("grpc.max_concurrent_streams", 8192),
    # A unary call is silent while it generates, and by default a client that pings meanwhile is cut off.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # A peer that vanishes without closing its connection would otherwise keep its calls for two hours.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # the limit that grpc really applies to a ping's answer
)

# For the last responses to leave. A health Watch never ends by itself, and takes all of it.
_GRACE_SECONDS = 1.0


class Listener:
    def __init__(self, generator: Generator, security: Security) -> None:
        self._generator = generator
        self._tls = None if security.tls is None else _read_tls(security.tls)
        self._health = health.aio.HealthServicer()
        self._publishing: set[asyncio.Task[None]] = set()
        middleware, keyless = Middleware(generator, security), Ledger()
        generating = middleware.serve(inference.SERVICE, inference.InferenceService(generator))
        services = {
            _INFERENCE: generating | {"Health": inference.serve_health(generator)},
            _TOKENIZER: middleware.serve(tokenizer.SERVICE, tokenizer.TokenizerService(generator)),
            _EMBEDDING: middleware.serve(embedding.SERVICE, embedding.EmbeddingService(generator)),
            health.SERVICE_NAME: standard.health_methods(self._health, keyless),
        }
        # grpcio has only v1alpha, whose messages are the same on the wire as v1's.
        services |= dict.fromkeys(
            (reflection.SERVICE_NAME, "grpc.reflection.v1.ServerReflection"),
            standard.reflection_methods([*services, reflection.SERVICE_NAME], keyless),
        )
        self._methods = {f"{service}/{name}": own[name] for service, own in services.items() for name in own}
        self._calls = Calls(self._methods, middleware.refuse_unknown, generator.fail)

    async def start(self, address: str) -> str:
        """Returns the address, with the port that the system chose if it was 0."""
        is_unix = address.startswith("unix:")
        host, _, port = address.rpartition(":")
        if not is_unix and not (host and port.isdecimal() and int(port) < 1 << 16):
            raise StartupError(f"--listen {address} must be HOST:PORT, such as 0.0.0.0:50051, or unix:PATH.")
        if is_unix and _is_in_use(address.removeprefix("unix:")):
            raise _cannot_listen(address)
        await self._publish(self._generator.state)
        self._generator.watchers.append(self._on_state)
        options = [*_OPTIONS, ("grpc.max_allowed_incoming_connections", limits.connections())]
        listen = Listen(address, options, [*self._methods], f"{_INFERENCE}/Abort", self._tls)
        if (bound := await self._calls.start(listen)) is None:
            await self.stop()
            raise _cannot_listen(address)
        return address if is_unix else f"{host}:{bound}"

    async def stop(self) -> None:
        await self._calls.stop(_GRACE_SECONDS)

    def _on_state(self, state: State) -> None:
        task = asyncio.create_task(self._publish(state))
        self._publishing.add(task)
        task.add_done_callback(self._publishing.discard)

    async def _publish(self, state: State) -> None:
        ready, alive = state is State.SERVING, state is not State.FAILED
        statuses = health_pb2.HealthCheckResponse
        for service, good in (
            dict.fromkeys(("", _INFERENCE, _TOKENIZER, _EMBEDDING), ready) | {"liveness": alive}
        ).items():
            await self._health.set(service, statuses.SERVING if good else statuses.NOT_SERVING)


def _read_tls(tls: Tls) -> tuple[bytes, bytes, bytes | None]:
    authorities = None if tls.client_ca is None else read_pem("--tls-client-ca", tls.client_ca)
    return read_pem("--tls-key", tls.key), read_pem("--tls-cert", tls.cert), authorities


def _is_in_use(path: str) -> bool:
    """grpc replaces a socket file that is in its way, even one that a live server listens on."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):  # as for a path that is too long
        return probe.connect_ex(path) == 0
    return False


def _cannot_listen(address: str) -> StartupError:
    return StartupError(
        f"Cannot listen on {address}: it is in use, or is not an address that this process may take. "
        "Stop the other server, or choose another address with --listen."
    )
