"""Errors as gRPC statuses, with google.rpc details."""

from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2

from ..errors import CallError, Code

Context = grpc.aio.ServicerContext[Any, Any]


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
    await context.abort(
        code, str(error), (*trailers, ("grpc-status-details-bin", status.SerializeToString()))
    )
