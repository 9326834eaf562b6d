"""Bounds the calls that have yet to start, in number and in prompt tokens, and says who gives way."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import overloaded
from .call import Call
from .query import Query, Text, Tokens

_TOKENS_PER_PLACE = 1024
_BYTES_PER_TOKEN = 4


@dataclass(eq=False)
class _Lane:
    """One caller's calls of one priority."""

    caller: Hashable
    priority: int
    calls: dict[Call, int] = field(default_factory=dict)  # with their tokens, oldest first
    tokens: int = 0


class Backlog:
    """A call is in it from its arrival to its first step. The order in which they start is the scheduler's.

    When it is full, the newest call of the lowest priority gives way. Within a priority, that of the caller
    with the largest share does, unless the newcomer's caller would then have as much.
    """

    def __init__(self, places: int) -> None:
        self.tokens = 0
        self._places = places
        self._max_tokens = places * _TOKENS_PER_PLACE
        self._lanes: dict[tuple[Hashable, int], _Lane] = {}
        self._waiting: dict[Call, _Lane] = {}

    def hold(self, tokens: Mapping[Call, int], caller: Hashable, priority: int) -> list[Call]:
        """Takes in all of one request's choices or none, or corrects their sizes. Returns those it put out.

        An empty queue takes any number, of any length, since waiting would never help those.
        """
        for call in tokens:
            self.release(call)
        if not tokens:
            return []
        lane, size = self._lanes.get((caller, priority)) or _Lane(caller, priority), sum(tokens.values())
        displaced = self._find_room(lane, len(tokens), size)
        for call in displaced:
            self.release(call)
        self._lanes[caller, priority] = lane
        self._waiting |= dict.fromkeys(tokens, lane)
        lane.calls |= tokens
        lane.tokens += size
        self.tokens += size
        return displaced

    def release(self, call: Call) -> None:
        if lane := self._waiting.pop(call, None):
            size = lane.calls.pop(call)
            lane.tokens -= size
            self.tokens -= size
            if not lane.calls:
                del self._lanes[lane.caller, lane.priority]

    def _find_room(self, own: _Lane, count: int, size: int) -> list[Call]:
        """Raises if there is none to be had, and then nobody has to leave."""
        displaced: list[Call] = []
        tokens = self.tokens + size
        if not (limit := self._exceeded(len(self._waiting), count, tokens)):
            return displaced
        claim = _claim(own.priority, len(own.calls) + count, own.tokens + size)
        left = {lane: (len(lane.calls), lane.tokens) for lane in self._lanes.values()}
        newest = {lane: reversed(lane.calls) for lane in left}
        while limit:
            lane = min(left, key=lambda lane: _claim(lane.priority, *left[lane]))
            if _claim(lane.priority, *left[lane]) >= claim:
                raise overloaded(f"the queue is full; it holds {limit}")
            displaced.append(call := next(newest[lane]))
            tokens -= lane.calls[call]
            left[lane] = left[lane][0] - 1, left[lane][1] - lane.calls[call]
            if not left[lane][0]:
                del left[lane]
            limit = self._exceeded(len(self._waiting) - len(displaced), count, tokens)
        return displaced

    def _exceeded(self, waiting: int, coming: int, tokens: int) -> str:
        if waiting and waiting + coming > self._places:
            return f"{self._places} requests"
        return f"{self._max_tokens} prompt tokens" if waiting and tokens > self._max_tokens else ""


def _claim(priority: int, calls: int, tokens: int) -> tuple[int, int]:
    """The weakest gives way. A share of the queue is that of its places or of its tokens, the larger."""
    return priority, -max(calls * _TOKENS_PER_PLACE, tokens)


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
