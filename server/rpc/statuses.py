"""Errors as gRPC statuses, with google.rpc details."""

from google.rpc import code_pb2, error_details_pb2, status_pb2

from ..errors import CallError, Code
from .relay.link import Status

NO_REQUEST = Status("INVALID_ARGUMENT", "the call has no request")


def of_error(error: CallError, *trailers: tuple[str, str | bytes]) -> Status:
    status = status_pb2.Status(code=code_pb2.Code.Value(error.code.name), message=str(error))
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
        trailers = (*trailers, ("grpc-retry-pushback-ms", str(milliseconds)))
    details = ("grpc-status-details-bin", status.SerializeToString())
    return Status(error.code.name, str(error), (*trailers, details))
