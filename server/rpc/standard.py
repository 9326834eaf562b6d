"""grpcio's own health and reflection services. They need no key, and a request to them holds only a name.

Their requests are counted in a ledger of their own, so callers without a key take no room from the others.
"""

from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ..errors import CallError, Code, forget_frames
from ..generation.ledger import Hold, Ledger
from . import statuses
from .compression import inflate
from .receiving import receive
from .statuses import Context

_REQUEST_BYTES = 64 << 10


def health_methods(servicer: Any, ledger: Ledger) -> dict[str, Any]:
    async def answer(method: Any, _: object, context: Context) -> Any:
        if (request := await _read(health_pb2.HealthCheckRequest, context, ledger)) is not None:
            return await method(request, context)
        statuses.set_no_request(context)
        return None

    write = health_pb2.HealthCheckResponse.SerializeToString
    return {
        "Check": grpc.stream_unary_rpc_method_handler(partial(answer, servicer.Check), None, write),
        "Watch": grpc.stream_stream_rpc_method_handler(partial(answer, servicer.Watch), None, write),
    }


def reflection_methods(services: Iterable[str], ledger: Ledger) -> dict[str, Any]:
    servicer = reflection.aio.ReflectionServicer(services)

    async def requests(context: Context) -> AsyncIterator[Message]:
        while (request := await _read(reflection_pb2.ServerReflectionRequest, context, ledger)) is not None:
            yield request

    async def answer(_: object, context: Context) -> AsyncIterator[bytes]:
        async for response in servicer.ServerReflectionInfo(requests(context), context):
            yield response.SerializeToString()

    return {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(answer)}


async def _read(kind: type[Message], context: Context, ledger: Ledger) -> Message | None:
    """None if the call has no more requests."""
    try:
        async with Hold(ledger) as hold:
            return _parse(await receive(context, hold), kind)
    except EOFError:
        return None
    except CallError as refusal:
        forget_frames(refusal)
        await statuses.abort(context, refusal, [])


def _parse(data: bytes, kind: type[Message]) -> Message:
    try:
        if len(data) <= _REQUEST_BYTES and (plain := inflate(data, _REQUEST_BYTES)) is not None:
            return kind.FromString(plain)
    except DecodeError as error:
        raise CallError(Code.INVALID_ARGUMENT, f"the request is not a {kind.DESCRIPTOR.name}") from error
    raise CallError(Code.RESOURCE_EXHAUSTED, f"the request is over the limit of {_REQUEST_BYTES} bytes")
