"""Parses a request's bytes, once it is known what that will cost. Two bytes can become eighty."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.wrappers_pb2 import BytesValue

from .. import lanes, limits
from ..errors import CallError, Code
from ..generation.ledger import Hold
from .compression import inflate

M = TypeVar("M", bound=Message)

_INLINE_BYTES = 64 << 10
_PIECE_BYTES = 256 << 10  # of a list of numbers, for one call that holds the GIL
_FIELD_BYTES, _NUMBER_BYTES = 256, 12  # once parsed, and read into a query
_VARINT, _SIZED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}
_CONTINUED = bytes(range(128, 256))  # the bytes of a varint before its last


async def parse(data: bytes, kind: type[M], hold: Hold) -> M:
    hold.count_request(2 * len(data))
    try:
        # Only a small message may be inflated here: a large one can take long, and still give few bytes.
        if len(data) <= lanes.MEDIUM_BYTES and (plain := inflate(data, lanes.MEDIUM_BYTES)) is not None:
            hold.count_request(2 * len(plain))
            if len(plain) <= _INLINE_BYTES:
                return kind.FromString(plain)
            message, size = await lanes.run(len(plain), partial(_parse_plain, plain, kind))
        else:
            message, size = await lanes.run(limits.MESSAGE_BYTES, partial(_parse_large, data, kind))
    except (DecodeError, IndexError):
        raise CallError(Code.INVALID_ARGUMENT, f"the request is not a {kind.DESCRIPTOR.name}") from None
    hold.count_request(size)
    return message


def _parse_large(data: bytes, kind: type[M]) -> tuple[M, int]:
    if (plain := inflate(data, limits.MESSAGE_BYTES)) is None:
        problem = (
            f"the request is over the limit of {limits.MESSAGE_BYTES} bytes once decompressed: shorten it"
        )
        raise CallError(Code.RESOURCE_EXHAUSTED, problem)
    return _parse_plain(plain, kind)


def _parse_plain(data: bytes, kind: type[M]) -> tuple[M, int]:
    fields, numbers = _count(data, kind.DESCRIPTOR)
    message = kind()
    for part, piece in _pieces(message, data, 0, len(data)) if numbers > _PIECE_BYTES else [(message, data)]:
        with lanes.holding_gil():
            part.MergeFromString(piece)
    return message, 2 * len(data) + fields * _FIELD_BYTES + numbers * _NUMBER_BYTES


def _count(data: bytes, descriptor: Any) -> tuple[int, int]:
    """The fields at every depth, and the numbers in packed lists. It stops at a limit."""
    fields = numbers = 0
    messages = [(0, len(data), descriptor)]
    while messages:
        begin, end, descriptor = messages.pop()
        for field, _, start, stop in _fields(data, begin, end, descriptor):
            if (fields := fields + 1) > limits.OBJECTS:
                raise _too_large(f"{limits.OBJECTS} fields")
            if not fields % 1024:
                time.sleep(0.001)  # Each of a step's calls to torch would otherwise wait for the GIL.
            if field and field.message_type:
                messages.append((start, stop, field.message_type))
            elif field and field.is_packed:
                for at in range(start, stop, _PIECE_BYTES):
                    with lanes.holding_gil():
                        numbers += len(data[at : min(at + _PIECE_BYTES, stop)].translate(None, _CONTINUED))
    if numbers > limits.PACKED_NUMBERS:
        raise _too_large(f"{limits.PACKED_NUMBERS} numbers in its lists")
    return fields, numbers


def _pieces(message: Message, data: bytes, begin: int, end: int) -> Iterator[tuple[Message, bytes]]:
    """Cuts up long lists of numbers. Merged in order, each into its part, the pieces make the message."""
    for field, head, start, stop in _fields(data, begin, end, message.DESCRIPTOR):
        nested = field and field.message_type and not field.is_repeated
        if stop - start > _PIECE_BYTES and (nested or (field and field.is_packed)):
            yield message, data[begin:head]
            begin, key = stop, data[head : _varint(data, head)[1]]
            if nested:
                yield from _pieces(getattr(message, field.name), data, start, stop)
                continue
            while start < stop:
                cut = min(_varint(data, min(start + _PIECE_BYTES, stop) - 1)[1], stop)  # after a whole number
                yield message, key + BytesValue(value=data[start:cut]).SerializeToString()[1:]
                start = cut
    yield message, data[begin:end]


def _fields(data: bytes, at: int, end: int, descriptor: Any) -> Iterator[tuple[Any, int, int, int]]:
    """Each one's descriptor, if it is known and has a length; where it starts; and its content's range."""
    while at < end:
        head, field = at, None
        key, start = _varint(data, at)
        if key & 7 == _VARINT:
            _, at = _varint(data, start)
        elif key & 7 != _SIZED:
            at = start + _FIXED_BYTES.get(key & 7, 0)
        else:
            size, start = _varint(data, start)
            if (at := start + size) > end or key >> 32:
                raise DecodeError
            field = descriptor.fields_by_number.get(key >> 3)
        yield field, head, start, at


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
