"""Errors as HTTP statuses, in OpenAI's shape."""

import math
import re
from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from ..errors import CallError, Code, ContextLengthError

_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
}
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class RouteError(CallError):
    """A refusal for which HTTP has a status of its own."""

    def __init__(self, status: int, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.status = status


def status_of(error: CallError) -> int:
    return error.status if isinstance(error, RouteError) else _STATUSES[error.code]


def headers_of(error: CallError) -> dict[str, str]:
    if error.retry_after is not None:  # OpenAI's clients prefer the second.
        seconds = error.retry_after
        return {"retry-after": str(math.ceil(seconds)), "retry-after-ms": str(math.ceil(seconds * 1000))}
    if error.code is Code.UNAUTHENTICATED:
        return {"www-authenticate": "Bearer"}
    if error.code is Code.UNAVAILABLE:  # A new connection may reach another replica.
        return {"connection": "close"}
    return {}


def refusal(error: CallError) -> JSONResponse:
    return JSONResponse(describe(error, {}), status_of(error), headers_of(error))


def describe(error: CallError, names: Mapping[str, str]) -> dict[str, Any]:
    """`names` turns the contract's names for fields, as patterns, into those of the route."""
    message, field = str(error), error.field
    for pattern, name in names.items():
        message, field = re.sub(pattern, name, message), re.sub(pattern, name, field)
    kind = _TYPES.get(status_of(error), "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": field or None, "code": _code(error)}}


def _code(error: CallError) -> str:
    """OpenAI's own where its users act on them, and otherwise gRPC's."""
    if error.code is Code.UNAUTHENTICATED:
        return "invalid_api_key"
    if error.code is Code.NOT_FOUND and error.field == "model":
        return "model_not_found"
    if isinstance(error, ContextLengthError):
        return "context_length_exceeded"
    return error.code.name.lower()
