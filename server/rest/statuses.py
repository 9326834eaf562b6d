"""Errors as HTTP statuses, in OpenAI's shape."""

import math
import re
from collections.abc import Mapping
from functools import partial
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
    Code.ABORTED: 422,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
}
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_INDEX = re.compile(r"\[\d+\]")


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
    return JSONResponse(describe(error, {}, {}), status_of(error), headers_of(error))


def describe(error: CallError, names: Mapping[str, str], places: Mapping[str, str]) -> dict[str, Any]:
    name_of = partial(_name_of, names, places)
    message, field = error.message(name_of), name_of(error.field)
    kind = _TYPES.get(status_of(error), "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": field or None, "code": _code(error)}}


def _name_of(names: Mapping[str, str], places: Mapping[str, str], path: str) -> str:
    """The longest key that the path starts with, in whole steps, gives way to its value.

    In both, `[]` stands for any index. A key that ends in a dot is for the fields inside a message.
    `places` come first, and have exact indexes. A key that starts with a dot is for a field inside one.
    """
    if path in places:
        return places[path]
    holder, bracket, field = path.rpartition("]")
    if place := places.get(holder + bracket):
        return place + names.get(field, field)
    shape = _INDEX.sub("[]", path)
    for key in sorted(names, key=len, reverse=True):
        if shape == key or shape.startswith(key if key.endswith(".") else (f"{key}.", f"{key}[")):
            name = names[key] + shape.removeprefix(key)
            for index in _INDEX.findall(path):
                name = name.replace("[]", index, 1)
            return name
    return path


def _code(error: CallError) -> str:
    """OpenAI's own where its users act on them, and otherwise gRPC's."""
    if error.code is Code.UNAUTHENTICATED:
        return "invalid_api_key"
    if error.code is Code.NOT_FOUND and error.field == "model":
        return "model_not_found"
    if isinstance(error, ContextLengthError):
        return "context_length_exceeded"
    return error.code.name.lower()
