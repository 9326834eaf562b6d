"""Web pages as callers. A browser lets any page POST to any address, loopback included, and says whose page
it is in `Origin`. It shows the page the answer only if CORS headers allow that."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import CallError
from ..generation.query import ID_HEADER
from ..security import Security
from ..telemetry.telemetry import Telemetry
from . import statuses
from .exchange import peer_of


class OriginGuard:
    """ASGI middleware, around every route."""

    def __init__(self, app: ASGIApp, security: Security, telemetry: Telemetry) -> None:
        self._security = security
        self._telemetry = telemetry
        self._app = app
        if security.origins:
            self._app = CORSMiddleware(
                app,
                allow_origins=security.origins,
                allow_methods=("GET", "POST"),
                allow_headers=("*",),  # OpenAI's clients send a dozen of their own
                allow_private_network=True,
                expose_headers=(ID_HEADER, "x-request-id", "retry-after", "retry-after-ms"),
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        try:
            self._security.check_origin(headers.get("origin"))
        except CallError as error:
            with self._telemetry.observe(f"{scope['method']} *", headers, peer_of(scope)) as record:
                app = refusal = statuses.refusal(error)
                record.fail(error.code.name)
                record.http_status = refusal.status_code
        await app(scope, receive, send)
