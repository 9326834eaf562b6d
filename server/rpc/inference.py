"""slotline.v1.InferenceService.

A handler's task is cancelled when its caller cancels, disconnects or passes the deadline. That leaves the
`generate` block, which frees the slots.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from slotline.v1 import inference_pb2 as pb

from ..generation.call import Call
from ..generation.generator import Generator
from ..generation.query import ID_HEADER
from .middleware import Exchange
from .relay.calls import Context, Method
from .relay.link import Status
from .requests import read_query
from .responses import write_delta, write_health, write_live

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]


class InferenceService:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    async def Generate(self, request: pb.GenerateRequest, exchange: Exchange) -> pb.GenerateResponse:
        response, texts, thoughts = pb.GenerateResponse(), [], []
        async with self._call(request, exchange, stream=False) as call:
            name = self._answering(request)
            async for delta in call:
                response.MergeFrom(write_delta(delta, call.id, name))
                texts.append(delta.text)
                thoughts.append(delta.reasoning)
        response.text, response.reasoning = "".join(texts), "".join(thoughts)
        return response

    async def GenerateStream(self, request: pb.GenerateRequest, exchange: Exchange) -> None:
        async with self._call(request, exchange, stream=True) as call:
            name = self._answering(request)
            async for delta in call:
                await exchange.send(write_delta(delta, call.id, name), last=delta.finish is not None)

    async def Abort(self, request: pb.AbortRequest, exchange: Exchange) -> pb.AbortResponse:
        freed_slots = await self._generator.abort(exchange.caller, request.request_id)
        exchange.record.request_id = request.request_id
        return pb.AbortResponse(aborted=freed_slots is not None, freed_kv_slots=freed_slots or 0)

    async def ListRequests(self, _: pb.ListRequestsRequest, exchange: Exchange) -> pb.ListRequestsResponse:
        return pb.ListRequestsResponse(requests=map(write_live, self._generator.live_calls(exchange.caller)))

    def _answering(self, request: pb.GenerateRequest) -> str:
        return self._generator.loaded_model().answers_as(request.model)

    @asynccontextmanager
    async def _call(
        self, request: pb.GenerateRequest, exchange: Exchange, stream: bool
    ) -> AsyncIterator[Call]:
        caller, record = exchange.caller, exchange.record
        record.generates = True
        query = read_query(request)
        query.request_id = query.request_id or exchange.headers.get(ID_HEADER, "")
        async with self._generator.generate(caller, [query], stream, exchange.hold, record) as (call,):
            if call.request is not None:  # Any earlier, a header would keep a proxy from retrying.
                exchange.send_headers((ID_HEADER, call.id))
            yield call


def serve_health(generator: Generator) -> Method:
    """Like a probe, Health needs no key and leaves no trace. Its request has no field, and is never read."""

    async def health(context: Context) -> Status:
        await context.write(write_health(generator).SerializeToString())
        return Status()

    return health
