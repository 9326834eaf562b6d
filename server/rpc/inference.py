"""slotline.v1.InferenceService.

grpc cancels a handler's task when its caller cancels, disconnects or passes the deadline. That leaves the
`generate` block, which frees the slots.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from slotline.v1 import inference_pb2 as pb

from ..generation.call import Call
from ..generation.generator import Generator
from ..generation.query import ID_HEADER
from .middleware import Middleware
from .requests import read_query
from .responses import write_delta, write_health
from .statuses import Context

NAME = "slotline.v1.InferenceService"


class InferenceService:
    def __init__(self, generator: Generator, middleware: Middleware) -> None:
        self._middleware = middleware
        self._generator = generator

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        response, texts = pb.GenerateResponse(), []
        async with self._call(request, context, stream=False) as call:
            async for delta in call:
                response.MergeFrom(write_delta(delta, call.id, self._generator.name))
                texts.append(delta.text)
        response.text = "".join(texts)
        return response

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with self._call(request, context, stream=True) as call:
            async for delta in call:
                await context.write(write_delta(delta, call.id, self._generator.name))

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        async with self._middleware.answer(f"{NAME}/Abort", context) as (caller, _, record):
            freed_slots = await self._generator.abort(caller, request.request_id)
            record.request_id = request.request_id
        return pb.AbortResponse(aborted=freed_slots is not None, freed_kv_slots=freed_slots or 0)

    async def Health(self, request: pb.HealthRequest, context: Context) -> pb.HealthResponse:
        # Like a probe, it needs no key and leaves no trace.
        return write_health(self._generator)

    @asynccontextmanager
    async def _call(self, request: pb.GenerateRequest, context: Context, stream: bool) -> AsyncIterator[Call]:
        method = f"{NAME}/GenerateStream" if stream else f"{NAME}/Generate"
        async with self._middleware.answer(method, context) as (caller, headers, record):
            record.generates = True
            query = read_query(request)
            query.request_id = query.request_id or headers.get(ID_HEADER, "")
            async with self._generator.generate(caller, query, stream, record) as call:
                if call.request is not None:  # Any earlier, a header would keep a proxy from retrying.
                    await context.send_initial_metadata(((ID_HEADER, call.id),))
                yield call
