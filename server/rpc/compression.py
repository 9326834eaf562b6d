"""Inflates compressed requests. grpc would do it on the event loop, where 16 KB can become 16 MiB."""

import zlib

from google.protobuf.message import DecodeError

OPTION = ("grpc.per_message_decompression", 0)

# grpc does not say which messages are compressed, but their first byte does: gzip's is no protobuf key, and
# deflate's is the key of an integer with field number 15, which no request has.
_FIRST_BYTES = (b"\x1f", b"\x78")
_EITHER_HEADER = 32 + zlib.MAX_WBITS
_PIECE_BYTES = 1024  # zlib copies each piece's output, of up to a megabyte, while it holds the GIL.


def inflate(data: bytes, most: int) -> bytes | None:
    """The message as it was before any compression, or None if that has over `most` bytes."""
    if not data.startswith(_FIRST_BYTES):
        return data if len(data) <= most else None
    # It is measured first. A buffer that grows leaves copies behind, several times its own size.
    inflater, size = zlib.decompressobj(_EITHER_HEADER), 0
    try:
        for at in range(0, len(data), _PIECE_BYTES):
            size += len(inflater.decompress(data[at : at + _PIECE_BYTES], most + 1 - size))
            if size > most:
                return None
            if inflater.unused_data:
                raise DecodeError
    except zlib.error:
        raise DecodeError from None
    if not inflater.eof:
        raise DecodeError
    return zlib.decompress(data, _EITHER_HEADER, size)
