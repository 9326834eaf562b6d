"""Errors as gRPC statuses, with google.rpc details."""

from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2

from ..generation.errors import CallError, Code

Context = grpc.aio.ServicerContext[Any, Any]


async def abort(context: Context, error: CallError) -> NoReturn:
    code = grpc.StatusCode[error.code.name]
    status = status_pb2.Status(code=code.value[0], message=str(error))
    metadata = {"field": error.field} if error.field else {}
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.code.name, domain="slotline", metadata=metadata)
    )
    if error.code is Code.INVALID_ARGUMENT:
        violation = error_details_pb2.BadRequest.FieldViolation(field=error.field, description=str(error))
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    await context.abort(code, str(error), (("grpc-status-details-bin", status.SerializeToString()),))
