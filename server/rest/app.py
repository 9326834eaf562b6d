"""Every route."""

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse

from ..generation.generator import Generator, State


def build_app(generator: Generator) -> FastAPI:
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})

    def probe(good: bool) -> PlainTextResponse:
        return PlainTextResponse(f"{generator.state.name}\n", 200 if good else 503)

    @app.get("/healthz")
    async def alive() -> PlainTextResponse:
        return probe(generator.state is not State.FAILED)

    @app.get("/readyz")
    async def ready() -> PlainTextResponse:
        return probe(generator.state is State.SERVING)

    return app
