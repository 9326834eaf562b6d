"""Every route."""

import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from starlette.exceptions import HTTPException

from ..errors import CallError, Code, quote
from ..generation.generator import Generator, State
from ..security import Security
from ..telemetry.telemetry import Telemetry
from . import statuses
from .api import Body
from .chat import ChatCompletion
from .completions import TextCompletion
from .exchange import Endpoint, peer_of
from .lightllm import Generate, GenerateStream
from .messages.request import CountTokens, CreateMessage
from .origins import OriginGuard
from .pooling import Embeddings, Rerank
from .responses.request import CreateResponse
from .tokens import Detokenize, Tokenize

_POSTS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": CreateResponse,
    "/v1/messages": CreateMessage,
    "/v1/messages/count_tokens": CountTokens,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,  # which Cohere's newer client calls
    "/generate": Generate,
    "/generate_stream": GenerateStream,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}


def build_app(generator: Generator, security: Security) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # Calls have theirs, as on gRPC.
        exception_handlers={HTTPException: partial(_no_route, generator.telemetry)},
    )
    for path, api in _POSTS.items():
        app.router.add_route(path, Endpoint(path, api, generator, security), ["POST"])  # type: ignore[arg-type]
    _add_models(app, generator, security)
    _add_operations(app, generator)
    app.add_middleware(OriginGuard, security, generator.telemetry)
    return app


def _add_models(app: FastAPI, generator: Generator, security: Security) -> None:
    started = int(time.time())

    def answer(request: Request, route: str, name: str | None) -> Response:
        with generator.telemetry.observe(f"GET {route}", request.headers, peer_of(request.scope)) as record:
            try:
                record.caller = security.identify(request.headers.items()).name
                model = generator.loaded_model()
                model.check_name(name or "")
                card: dict[str, Any] = {"object": "model", "created": started, "owned_by": "slotline"}
                card["max_model_len"] = model.info.context_length
                cards = [
                    {"id": each, **card} for each in ([name] if name else model.names + model.adapter_names)
                ]
                response = JSONResponse(cards[0] if name else {"object": "list", "data": cards})
            except CallError as error:
                record.fail(error.code.name, error.field)
                response = statuses.refusal(error)
            record.http_status = response.status_code
            return response

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        return answer(request, "/v1/models", None)

    @app.get("/v1/models/{name:path}")  # A hub name has a slash.
    async def get_model(request: Request, name: str) -> Response:
        return answer(request, "/v1/models/{name}", name)


def _add_operations(app: FastAPI, generator: Generator) -> None:
    def probe(good: bool) -> Response:
        return PlainTextResponse(f"{generator.state.name}\n", 200 if good else 503)

    @app.api_route("/healthz", methods=["GET", "HEAD"])
    async def alive() -> Response:
        return probe(generator.state is not State.FAILED)

    @app.api_route("/health", methods=["GET", "HEAD"])  # vLLM's name
    @app.api_route("/readyz", methods=["GET", "HEAD"])
    async def ready() -> Response:
        return probe(generator.state is State.SERVING)

    @app.get("/metrics")
    async def metrics() -> Response:
        telemetry = generator.telemetry
        return Response(await telemetry.prometheus(), media_type=telemetry.PROMETHEUS_TYPE)


async def _no_route(telemetry: Telemetry, request: Request, error: HTTPException) -> Response:
    message = f"there is no route {quote(request.method + ' ' + request.scope['path'])}"
    response = statuses.refusal(statuses.RouteError(error.status_code, Code.NOT_FOUND, message))
    response.headers.update(error.headers or {})
    name = f"{request.method} *"  # The path is the caller's.
    with telemetry.observe(name, request.headers, peer_of(request.scope)) as record:
        record.fail(Code.NOT_FOUND.name)
        record.http_status = error.status_code
    return response
