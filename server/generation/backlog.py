"""Bounds the calls that have yet to start, in number and in prompt tokens."""

import random

from ..errors import CallError, Code
from .call import Call
from .query import Query, Text, Tokens

_TOKENS_PER_PLACE = 1024
_BYTES_PER_TOKEN = 4
_RETRY_SECONDS = (0.25, 0.75)  # spread out, or callers that were refused together would return together


class Backlog:
    """Only an account: the order is the scheduler's. A call is in it from its arrival to its first step."""

    def __init__(self, places: int) -> None:
        self.tokens = 0
        self._places = places
        self._max_tokens = places * _TOKENS_PER_PLACE
        self._waiting: dict[Call, int] = {}

    def hold(self, call: Call, tokens: int) -> None:
        """Takes the call in, or corrects its size. An empty queue takes a prompt of any length."""
        self.release(call)
        if len(self._waiting) >= self._places:
            raise _full(f"{self._places} requests")
        if self._waiting and self.tokens + tokens > self._max_tokens:
            raise _full(f"{self._max_tokens} prompt tokens")
        self._waiting[call] = tokens
        self.tokens += tokens

    def release(self, call: Call) -> None:
        self.tokens -= self._waiting.pop(call, 0)


def guess_tokens(query: Query, context_length: int) -> int:
    """Text is charged before it is tokenized, so that a full queue refuses it without that work."""
    source = query.input
    if isinstance(source, Tokens):
        tokens = len(source.ids)
    else:
        size = len(source.text) if isinstance(source, Text) else sum(len(m.content) for m in source.messages)
        tokens = size // _BYTES_PER_TOKEN
    return min(tokens, context_length)


def _full(limit: str) -> CallError:
    message = f"the queue is full; it holds {limit}: retry later, or try another replica"
    return CallError(Code.RESOURCE_EXHAUSTED, message, retry_after=random.uniform(*_RETRY_SECONDS))
