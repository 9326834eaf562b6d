"""Bounds the calls that have yet to start, in number and in prompt tokens."""

from collections.abc import Iterator, Mapping, Sequence

from ..errors import overloaded
from .call import Call
from .query import Query, Text, Tokens

_TOKENS_PER_PLACE = 1024
_BYTES_PER_TOKEN = 4


class Backlog:
    """Only an account: the order is the scheduler's. A call is in it from its arrival to its first step."""

    def __init__(self, places: int) -> None:
        self.tokens = 0
        self._places = places
        self._max_tokens = places * _TOKENS_PER_PLACE
        self._waiting: dict[Call, int] = {}

    def hold(self, tokens: Mapping[Call, int]) -> None:
        """Takes in all of one request's choices or none, or corrects their sizes.

        An empty queue takes any number, of any length, since waiting would never help those.
        """
        for call in tokens:
            self.release(call)
        size = sum(tokens.values())
        if self._waiting and len(self._waiting) + len(tokens) > self._places:
            raise overloaded(f"the queue is full; it holds {self._places} requests")
        if self._waiting and self.tokens + size > self._max_tokens:
            raise overloaded(f"the queue is full; it holds {self._max_tokens} prompt tokens")
        self._waiting.update(tokens)
        self.tokens += size

    def release(self, call: Call) -> None:
        self.tokens -= self._waiting.pop(call, 0)


def guess_tokens(queries: Sequence[Query], context_length: int) -> Iterator[int]:
    """Text is charged before it is tokenized, so that a full queue refuses it without that work."""
    source, tokens = None, 0
    for query in queries:
        if query.input is not source:
            source = query.input
            if isinstance(source, Tokens):
                tokens = len(source.ids)
            elif isinstance(source, Text):
                tokens = len(source.text) // _BYTES_PER_TOKEN
            else:
                tokens = sum(len(message.content) for message in source.messages) // _BYTES_PER_TOKEN
        yield min(tokens, context_length)
