"""slotline.v1.InferenceService.

grpc cancels a handler's task when its caller cancels, disconnects or passes the deadline. That leaves the
`generate` block, which frees the slots.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from slotline.v1 import inference_pb2 as pb

from ..generation.call import Call
from ..generation.errors import CallError
from ..generation.generator import Generator
from . import statuses
from .requests import read_query
from .responses import write_delta, write_health
from .statuses import Context

_ID_HEADER = "slotline-request-id"


class InferenceService:
    def __init__(self, generator: Generator) -> None:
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
        try:
            freed_slots = await self._generator.abort(request.request_id)
        except CallError as error:
            await statuses.abort(context, error)
        return pb.AbortResponse(aborted=freed_slots is not None, freed_kv_slots=freed_slots or 0)

    async def Health(self, request: pb.HealthRequest, context: Context) -> pb.HealthResponse:
        return write_health(self._generator)

    @asynccontextmanager
    async def _call(self, request: pb.GenerateRequest, context: Context, stream: bool) -> AsyncIterator[Call]:
        try:
            query = read_query(request)
            query.request_id = query.request_id or _id_from_metadata(context)
            async with self._generator.generate(query, stream) as call:
                if call.request is not None:  # Any earlier, a header would keep a proxy from retrying.
                    await context.send_initial_metadata(((_ID_HEADER, call.id),))
                yield call
        except CallError as error:
            await statuses.abort(context, error)


def _id_from_metadata(context: Context) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == _ID_HEADER), "")
