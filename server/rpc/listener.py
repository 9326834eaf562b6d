"""The grpc.aio server: its options, its socket and the services on it."""

import asyncio
import socket
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection

from .. import limits
from ..errors import StartupError
from ..generation.generator import Generator, State
from ..generation.ledger import Ledger
from ..security import Security, Tls, read_pem
from . import compression, embedding, inference, standard, tokenizer
from .middleware import Middleware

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
        self._credentials = None if security.tls is None else _credentials(security.tls)
        self._server = grpc.aio.server(
            options=(*_OPTIONS, ("grpc.max_allowed_incoming_connections", limits.connections()))
        )
        self._health = health.aio.HealthServicer()
        self._publishing: set[asyncio.Task[None]] = set()
        middleware = Middleware(generator, security)
        # A registered method has its own queue of new calls, so Health and Abort pass a flood of Generate.
        register = self._server.add_registered_method_handlers
        methods = middleware.serve(inference.SERVICE, inference.InferenceService(generator))
        register(_INFERENCE, methods | {"Health": inference.serve_health(generator)})
        register(_TOKENIZER, middleware.serve(tokenizer.SERVICE, tokenizer.TokenizerService(generator)))
        register(_EMBEDDING, middleware.serve(embedding.SERVICE, embedding.EmbeddingService(generator)))
        keyless = Ledger()
        register(health.SERVICE_NAME, standard.health_methods(self._health, keyless))
        services = (_INFERENCE, _TOKENIZER, _EMBEDDING, health.SERVICE_NAME, reflection.SERVICE_NAME)
        # grpcio has only v1alpha, whose messages are the same on the wire as v1's.
        for name in (reflection.SERVICE_NAME, "grpc.reflection.v1.ServerReflection"):
            register(name, standard.reflection_methods(services, keyless))
        self._server.add_generic_rpc_handlers([_Unknown(middleware)])

    async def start(self, address: str) -> str:
        """Returns the address, with the port that the system chose if it was 0."""
        bound = self._bind(address)
        await self._publish(self._generator.state)
        self._generator.watchers.append(self._on_state)
        await self._server.start()
        return bound

    async def stop(self) -> None:
        await self._server.stop(_GRACE_SECONDS)

    def _bind(self, address: str) -> str:
        is_unix = address.startswith("unix:")
        host, _, port = address.rpartition(":")
        if not is_unix and not (host and port.isdecimal() and int(port) < 1 << 16):
            raise StartupError(f"--listen {address} must be HOST:PORT, such as 0.0.0.0:50051, or unix:PATH.")
        try:
            if is_unix:
                _check_unused(address.removeprefix("unix:"))
            if self._credentials is None:
                bound_port = self._server.add_insecure_port(address)
            else:
                bound_port = self._server.add_secure_port(address, self._credentials)
        except (RuntimeError, OSError) as error:
            raise StartupError(
                f"Cannot listen on {address}: it is in use, or is not an address that this process may take. "
                "Stop the other server, or choose another address with --listen."
            ) from error
        return address if is_unix else f"{host}:{bound_port}"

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


class _Unknown(grpc.GenericRpcHandler):
    """Added last, it gets the calls of methods that no service has."""

    def __init__(self, middleware: Middleware) -> None:
        self._handler: Any = grpc.stream_stream_rpc_method_handler(middleware.refuse_unknown)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        return self._handler


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    pair = (read_pem("--tls-key", tls.key), read_pem("--tls-cert", tls.cert))
    authorities = None if tls.client_ca is None else read_pem("--tls-client-ca", tls.client_ca)
    return grpc.ssl_server_credentials([pair], authorities, require_client_auth=authorities is not None)


def _check_unused(path: str) -> None:
    """grpc replaces a socket file that is in its way, even one that a live server listens on."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OSError(f"a server answers on {path}")
