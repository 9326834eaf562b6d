"""Parses a request's bytes, once it is known what that will cost. Two bytes can become eighty."""

import time
from functools import partial
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from .. import limits
from ..errors import CallError, Code
from ..generation import lanes
from ..generation.ledger import Hold

M = TypeVar("M", bound=Message)

_INLINE_BYTES = 64 << 10
_FIELD_BYTES, _NUMBER_BYTES = 256, 12  # once parsed, and read into a query
_VARINT, _SIZED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}
_CONTINUED = bytes(range(128, 256))  # the bytes of a varint before its last
_TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


async def parse(data: bytes, kind: type[M], hold: Hold) -> M:
    hold.count_request(2 * len(data))
    try:
        if len(data) <= _INLINE_BYTES:
            return kind.FromString(data)
        message, size = await lanes.run(len(data), partial(_parse_large, data, kind))
    except (DecodeError, IndexError):
        raise CallError(Code.INVALID_ARGUMENT, f"the request is not a {kind.DESCRIPTOR.name}") from None
    hold.count_request(size)
    return message


def _parse_large(data: bytes, kind: type[M]) -> tuple[M, int]:
    fields, numbers = _count(data, kind.DESCRIPTOR)
    return kind.FromString(data), 2 * len(data) + fields * _FIELD_BYTES + numbers * _NUMBER_BYTES


def _count(data: bytes, descriptor: Any) -> tuple[int, int]:
    """The fields at every depth, and the numbers in packed lists. It stops at a limit."""
    fields = numbers = 0
    messages = [(0, len(data), descriptor)]
    while messages:
        at, end, descriptor = messages.pop()
        while at < end:
            if (fields := fields + 1) > limits.OBJECTS:
                raise _too_large(f"{limits.OBJECTS} fields")
            if not fields % 1024:
                time.sleep(0.001)  # Each of a step's calls to torch would otherwise wait for the GIL.
            key, at = _varint(data, at)
            if key & 7 == _VARINT:
                _, at = _varint(data, at)
            elif key & 7 != _SIZED:
                at += _FIXED_BYTES.get(key & 7, 0)
            else:
                size, start = _varint(data, at)
                if (at := start + size) > end or key >> 32:
                    raise DecodeError
                field = descriptor.fields_by_number.get(key >> 3)
                if field and field.message_type:
                    messages.append((start, at, field.message_type))
                elif field and field.type not in _TEXTS:
                    numbers += len(data[start:at].translate(None, _CONTINUED))
    if numbers > limits.PACKED_NUMBERS:
        raise _too_large(f"{limits.PACKED_NUMBERS} numbers in its lists")
    return fields, numbers


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if data[at] < 128:
        return data[at], at + 1
    value = 0
    for index in range(10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value, at + index + 1
    raise DecodeError


def _too_large(limit: str) -> CallError:
    return CallError(Code.INVALID_ARGUMENT, f"the request has over {limit}: split it")
