"""The limits that several parts of the server apply, and their checks. docs/limits.md lists every limit."""

import resource
import secrets
from collections.abc import Collection, Sized
from itertools import chain
from typing import Any

from .errors import invalid

# Connections.
CONNECTIONS = 8192  # on each port
OWN_FILES = 128  # descriptors that connections leave to the server
HEADERS, HEADER_BYTES = 256, 64 << 10
PIPELINED, PIPELINED_BYTES = 16, 256 << 10
ARRIVAL_SECONDS = 30
BODY_BYTES_PER_SECOND = 8192
UNREAD_SECONDS = 60

# What is held for all callers together.
REQUESTS_BYTES = 512 << 20
UNSENT_BYTES = 256 << 20

# One call. Parsing holds the GIL, for a time that depends on the values far more than on the bytes.
MESSAGE_BYTES = 16 << 20
OBJECTS = 100_000  # protobuf's fields, or JSON's objects, lists, keys and strings
PACKED_NUMBERS = 1 << 22
LOGPROBS = 1 << 20  # unsent, `top` entries included, over all of its choices
NESTING, NESTED_LEVELS = 64, 2_000_000  # of the JSON that a template is given
MARKUP_BYTES = 1 << 20  # what a template may add to a chat's contents, its tools included
ID_BYTES = 256  # and a cache salt's
CHAT_MESSAGES = 4096
TEMPLATE_ARGUMENT_BYTES = 64 << 10
TOOLS = 128
TOOL_CALLS = 4096  # in all of a chat's messages
SCHEMA_BYTES = 256 << 10  # and those of all choices, or of all tools
REGEX_BYTES = 16 << 10
LARK_BYTES = 64 << 10
CHOICES = 4096
IMAGES, IMAGE_PIXELS, IMAGES_TOKENS = 64, 50_000_000, 1 << 16
TEXTS, TEXTS_TOKENS = 2048, 1 << 20  # to embed or rerank


def connections() -> int:
    """The most on one port, so that the server and its relay together stay within one `ulimit -n`."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return CONNECTIONS if files == resource.RLIM_INFINITY else min(CONNECTIONS, (files - OWN_FILES) // 2)


def text_bytes(context_length: int) -> int:
    """The most text that is tokenized for one call. Prose has about 4 bytes a token."""
    return max(1 << 20, 16 * context_length)


def check_count(field: str, items: Sized, limit: int) -> None:
    if len(items) > limit:
        raise invalid(field, f"has {len(items)} entries; the limit is {limit}")


def check_tool_calls(count: int) -> None:
    if count > TOOL_CALLS:
        raise invalid("chat.messages", f"has {count} tool calls; the limit is {TOOL_CALLS}")


def check_bytes(field: str, size: int, limit: int) -> None:
    if size > limit:
        raise invalid(field, f"has {size} bytes; the limit is {limit}: shorten it")


def check_nesting(field: str, values: list[Any]) -> None:
    """Templates print JSON indented, so a value costs them as much as it is deep."""
    depth = levels = 0
    while values:
        levels += depth * len(values)
        if depth > NESTING:
            raise invalid(field, f"has JSON that is nested over {NESTING} deep: flatten it")
        if levels > NESTED_LEVELS:
            raise invalid(field, f"has JSON values whose depths add up to over {NESTED_LEVELS}: flatten it")
        nested = [v.values() if isinstance(v, dict) else v for v in values if isinstance(v, dict | list)]
        depth, values = depth + 1, list(chain.from_iterable(nested))


def check_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        token = max(ids) if min(ids) >= 0 else min(ids)
        raise invalid(field, f"has token id {token}; this model's ids are 0 to {vocab_size - 1}")


def choose_request_id(given: str) -> str:
    """The caller's, once it is checked, or a new one if that is empty."""
    request_id = given or secrets.token_hex(16)
    check_request_id(request_id)
    return request_id


def check_request_id(request_id: str) -> None:
    if not (0 < len(request_id) <= ID_BYTES and request_id.isascii() and request_id.isprintable()):
        raise invalid("request_id", f"must be 1 to {ID_BYTES} printable ASCII characters")
