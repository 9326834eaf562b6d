"""grpcio's own health and reflection services. They need no key, and a request to them holds only a name.

Their requests are counted in a ledger of their own, so callers without a key take no room from the others.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ..errors import CallError, Code, forget_frames
from ..generation.ledger import Hold, Ledger
from . import statuses
from .compression import inflate
from .receiving import receive
from .relay.calls import Context, Method
from .relay.link import Status

_REQUEST_BYTES = 64 << 10


class _ServicerContext:
    """What these services use of grpc's own, and the reading of their requests."""

    def __init__(self, context: Context, ledger: Ledger) -> None:
        self._context, self._ledger = context, ledger

    async def read(self, kind: type[Message]) -> Message | None:
        """None if the call has no more requests."""
        try:
            async with Hold(self._ledger) as hold:
                return _parse(await receive(self._context, hold), kind)
        except EOFError:
            return None

    async def write(self, response: Message) -> None:
        await self._context.write(response.SerializeToString())

    async def abort(self, _: object) -> NoReturn:
        """Check calls it, for this one reason."""
        raise CallError(Code.NOT_FOUND, "there is no such service")


def health_methods(servicer: Any, ledger: Ledger) -> dict[str, Method]:
    async def answer(method: Any, context: _ServicerContext) -> Status:
        if (request := await context.read(health_pb2.HealthCheckRequest)) is None:
            return statuses.NO_REQUEST
        await context.write(await method(request, context))  # Watch never returns.
        return Status()

    return {
        name: partial(_serve, partial(answer, getattr(servicer, name)), ledger) for name in ("Check", "Watch")
    }


def reflection_methods(services: Iterable[str], ledger: Ledger) -> dict[str, Method]:
    servicer = reflection.aio.ReflectionServicer(services)

    async def requests(context: _ServicerContext) -> AsyncIterator[Message]:
        while (request := await context.read(reflection_pb2.ServerReflectionRequest)) is not None:
            yield request

    async def answer(context: _ServicerContext) -> Status:
        async for response in servicer.ServerReflectionInfo(requests(context), context):
            await context.write(response)
        return Status()

    return {"ServerReflectionInfo": partial(_serve, answer, ledger)}


async def _serve(
    answer: Callable[[_ServicerContext], Awaitable[Status]], ledger: Ledger, context: Context
) -> Status:
    try:
        return await answer(_ServicerContext(context, ledger))
    except CallError as refusal:
        forget_frames(refusal)
        return statuses.of_error(refusal)


def _parse(data: bytes, kind: type[Message]) -> Message:
    try:
        if len(data) <= _REQUEST_BYTES and (plain := inflate(data, _REQUEST_BYTES)) is not None:
            return kind.FromString(plain)
    except DecodeError as error:
        raise CallError(Code.INVALID_ARGUMENT, f"the request is not a {kind.DESCRIPTOR.name}") from error
    raise CallError(Code.RESOURCE_EXHAUSTED, f"the request is over the limit of {_REQUEST_BYTES} bytes")
