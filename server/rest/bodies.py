"""Reads a request's JSON into a pydantic model, within limits that keep the event loop's turn short."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, FailFast, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json
from starlette.requests import Request

from .. import lanes, limits
from ..errors import CallError, Code, invalid
from ..generation.ledger import TOKEN_BYTES, Hold
from .statuses import RouteError

_VALUES = 1_000_000  # enough for a batch of token ids
_OBJECT_BYTES = 256  # once parsed
_INLINE_BYTES = 64 << 10  # A larger body is read in a thread, which lets the loop in while it is validated.
_PIECE_BYTES = 256 << 10  # counted at a time

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

Integer = Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]
TokenId = Annotated[int, Field(strict=True)]  # Its range is checked later, in a third of the time.
Many = Annotated[list[T], FailFast()]
OneOrMany = Annotated[Many[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
# Other servers' fields that change the answer, each with the values at which it does not.
Unsupported = Mapping[str, tuple[object, ...]]


class Fields(BaseModel):
    """A JSON object. Null means unset, and an unknown field is ignored unless it is listed here."""

    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise PydanticCustomError("object", "must be an object")
        for name, neutral in cls.unsupported.items():
            if fields.get(name) is not None and fields[name] not in neutral:
                problem = "is not supported, and would change the answer: remove it"
                raise PydanticCustomError("unsupported", problem, {"field": name})
        return {name: value for name, value in fields.items() if value is not None}


async def read(request: Request, model: type[M], hold: Hold) -> M:
    """The content type is not checked, since `curl -d` and many scripts send a wrong one."""
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
        hold.count_request(len(body))
    if len(body) <= _INLINE_BYTES:
        return _parse(body, model)
    fields, size = await lanes.run(len(body), partial(_parse_large, body, model))
    hold.count_request(size)
    return fields


def _parse_large(body: bytearray, model: type[M]) -> tuple[M, int]:
    objects, values = _count(body)
    return _parse(body, model), 2 * len(body) + objects * _OBJECT_BYTES + values * TOKEN_BYTES


def _parse(body: bytearray, model: type[M]) -> M:
    try:  # Unlike the standard library, this refuses half a surrogate pair, which no tokenizer can take.
        with lanes.holding_gil():
            # If it cached values too, it would keep a short prompt after its call has ended.
            fields = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise CallError(Code.INVALID_ARGUMENT, f"the body is not JSON in UTF-8: {error}") from error
    try:
        with lanes.holding_gil():
            return model.model_validate(fields)
    except ValidationError as error:
        raise _explain(error) from error


def _check_size(size: int) -> None:
    if size > limits.MESSAGE_BYTES:
        raise _too_large(f"the body is over the limit of {limits.MESSAGE_BYTES} bytes: shorten it")


def _count(body: bytearray) -> tuple[int, int]:
    """Its objects, lists, keys and strings, and its values. Raises if either is over its limit."""
    brackets = quotes = objects = values = 0
    escape = b""  # a backslash that ended the piece before
    for at in range(0, len(body), _PIECE_BYTES):
        with lanes.holding_gil():
            # With the escapes gone, every quote opens or closes a string.
            piece = (escape + body[at : at + _PIECE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
            escape, parts = b"\\" * piece.endswith(b"\\"), piece.split(b'"')
            outside = b"".join(parts[quotes % 2 :: 2])
            quotes += len(parts) - 1
            brackets += outside.count(b"{") + outside.count(b"[")
            values += outside.count(b",")
        if (objects := quotes // 2 + brackets) > limits.OBJECTS:
            raise _too_large(f"the body has over {limits.OBJECTS} objects, lists, keys and strings: split it")
        if values > _VALUES:
            raise _too_large(f"the body has over {_VALUES} values: split it")
    return objects, values


def _too_large(message: str) -> CallError:
    return RouteError(413, Code.RESOURCE_EXHAUSTED, message)


def _explain(error: ValidationError) -> CallError:
    first = error.errors(include_url=False, include_input=False)[0]
    path = [*first["loc"], first["ctx"]["field"]] if first["type"] == "unsupported" else first["loc"]
    if "logit_bias" in path:  # Its keys are the caller's text, and a field's name is logged.
        path = path[: path.index("logit_bias") + 1]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    problem = first["msg"].replace("Field required", "is missing").replace("Input should", "must")
    if first["type"] == "too_long":
        problem = "has {actual_length} entries; the limit is {max_length}".format_map(first["ctx"])
    if not field:
        return CallError(Code.INVALID_ARGUMENT, f"the body {problem}")
    return invalid(field, problem)
