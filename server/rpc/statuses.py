"""Errors as gRPC statuses, with google.rpc details."""

import asyncio
from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2

from ..errors import CallError, Code

Context = grpc.aio.ServicerContext[Any, Any]


def set_no_request(context: Context) -> None:
    """It sends nothing itself, since a call that has no request may have been cancelled."""
    context.set_code(grpc.StatusCode.INVALID_ARGUMENT)
    context.set_details("the call has no request")


async def abort(context: Context, error: CallError, trailers: list[tuple[str, str | bytes]]) -> NoReturn:
    code = grpc.StatusCode[error.code.name]
    status = status_pb2.Status(code=code.value[0], message=str(error))
    metadata = {"field": error.field} if error.field else {}
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.code.name, domain="slotline", metadata=metadata)
    )
    if error.code is Code.INVALID_ARGUMENT:
        violation = error_details_pb2.BadRequest.FieldViolation(field=error.field, description=str(error))
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    if error.retry_after is not None:
        milliseconds = round(error.retry_after * 1000)
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(milliseconds)
        status.details.add().Pack(retry)
        trailers = [*trailers, ("grpc-retry-pushback-ms", str(milliseconds))]
    details = ("grpc-status-details-bin", status.SerializeToString())
    try:
        await context.abort(code, str(error), (*trailers, details))
    except grpc.aio.InternalError:  # Its caller has gone, and grpc would log that as a fault.
        raise asyncio.CancelledError from None
