"""The limits on a request's size that several parts of the server apply, and their checks."""

import secrets
from collections.abc import Collection, Sized

from .errors import invalid

MESSAGE_BYTES = 16 << 20
ID_BYTES = 256  # and a cache salt's
CHAT_MESSAGES = 4096
TEMPLATE_ARGUMENT_BYTES = 64 << 10
TOOLS = 128
TOOL_CALLS = 4096  # in all of a chat's messages
SCHEMA_BYTES = 256 << 10  # and those of all choices, or of all tools
REGEX_BYTES = 16 << 10
LARK_BYTES = 64 << 10
CHOICES = 4096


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
