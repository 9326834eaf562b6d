"""Whose turn it is: the order in which requests get rows, memory and a step's tokens.

A higher priority goes first, and takes what it needs from a lower one. Within a priority, the caller who
has been served the fewest tokens goes first, and takes nothing away: so fairness never preempts. This is
the virtual token counter of "Fairness in Serving Large Language Models". A caller's own requests go in
order of arrival.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heapreplace
from math import inf
from operator import attrgetter

from .step import Sequence

_ARRIVAL = attrgetter("arrival")
_LOOKAHEAD = 32  # of a lane's requests may be passed in one step, which bounds the cost of planning
_SHORT_ANSWER = 256  # tokens: what a request that passes is taken to add to its prompt, at most
_SMALL = 4  # it may be at most one part in so many of what may still pass


@dataclass(eq=False, slots=True)
class _Lane:
    """One caller's requests of one priority."""

    priority: int
    waiting: list[Sequence] = field(default_factory=list)  # in order of arrival
    waiting_tokens: int = 0
    running: set[Sequence] = field(default_factory=set)
    served: int = 0  # tokens, beyond those of the least served lane that wants more at this priority


class Policy:
    def __init__(self) -> None:
        self.waiting = 0
        self._lanes: dict[tuple[int, Hashable], _Lane] = {}
        self._rows: Counter[Hashable] = Counter()  # by caller
        # Within one plan: the first request that found no memory, and the highest priority that has to wait.
        self._blocked: Sequence | None = None
        self._closed = -inf

    # What the scheduler tells it.

    def enqueue(self, sequence: Sequence) -> None:
        priority = sequence.request.priority
        lane = self._lanes.setdefault((priority, sequence.request.caller), _Lane(priority))
        insort(lane.waiting, sequence, key=_ARRIVAL)
        lane.waiting_tokens += sequence.known
        self.waiting += 1

    def dequeue(self, sequence: Sequence) -> None:
        lane = self._lane(sequence)
        del lane.waiting[bisect_left(lane.waiting, sequence.arrival, key=_ARRIVAL)]
        lane.waiting_tokens -= sequence.known
        self.waiting -= 1

    def start(self, sequence: Sequence) -> None:
        self.dequeue(sequence)
        self._lane(sequence).running.add(sequence)
        self._rows[sequence.request.caller] += 1
        if self._blocked is not None:
            self._blocked.passed_by += _size(sequence)

    def stop(self, sequence: Sequence) -> None:
        caller = sequence.request.caller
        self._lane(sequence).running.remove(sequence)
        self._closed = max(self._closed, sequence.request.priority)  # or later ones would take its place
        self._rows[caller] -= 1
        if not self._rows[caller]:
            del self._rows[caller]

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self._lane(sequence).served += tokens

    def block(self, sequence: Sequence) -> None:
        """It found no memory. Small requests may pass it, until they add up to its own length."""
        if self._blocked is None:
            self._blocked = sequence
        else:
            self.close()

    def close(self) -> None:
        """No more requests start in this step."""
        self._closed = inf

    # What the scheduler asks.

    def turns(self, prefills: list[Sequence]) -> Iterator[Sequence]:
        """Those that want tokens of a new step, running or waiting. Each turn follows from the charges."""
        self._blocked, self._closed = None, -inf
        lines: defaultdict[_Lane, list[Sequence]] = defaultdict(list)
        for sequence in prefills:
            lines[self._lane(sequence)].append(sequence)
        for lane in self._lanes.values():
            if lane.waiting and not self._at_limit(lane.waiting[0]):
                lines[lane] += lane.waiting
        self._settle(lines)

        heap = [(self.rank(line[0]), 0, 0, line) for line in lines.values()]
        heapify(heap)
        while heap:
            _, at, passed, line = heap[0]
            sequence = line[at]
            if sequence.row < 0 and (sequence.request.priority <= self._closed or self._at_limit(sequence)):
                passed = _LOOKAHEAD
            elif sequence.row >= 0 or self._may_pass(sequence):
                yield sequence
            passed += sequence.row < 0
            if passed < _LOOKAHEAD and at + 1 < len(line):
                heapreplace(heap, (self.rank(line[at + 1]), at + 1, passed, line))
            else:
                heappop(heap)

    def rank(self, sequence: Sequence) -> tuple[int, int, int]:
        """The lowest goes first, and the highest is preempted first."""
        return -sequence.request.priority, self._lane(sequence).served, sequence.arrival

    def outranks(self, sequence: Sequence, other: Sequence) -> bool:
        """Whether it may take what the other holds."""
        return sequence.request.priority > other.request.priority

    def victim(self, sequence: Sequence) -> Sequence | None:
        """The running request that is first to give way to this one."""
        priority = sequence.request.priority
        lower = [lane for lane in self._lanes.values() if lane.priority < priority and lane.running]
        return max((max(lane.running, key=_ARRIVAL) for lane in lower), key=self.rank, default=None)

    def heads(self) -> list[Sequence]:
        return [lane.waiting[0] for lane in self._lanes.values() if lane.waiting]

    def backlog(self, prefills: list[Sequence]) -> tuple[list[Sequence], int]:
        """The highest priority's prefills and waiting tokens. A lower one's must not lengthen its steps."""
        lanes = [lane for lane in self._lanes.values() if lane.running or lane.waiting]
        top = max((lane.priority for lane in lanes), default=0)
        started = [s for s in prefills if s.request.priority == top]
        return started, sum(lane.waiting_tokens for lane in lanes if lane.priority == top)

    def _settle(self, wanting: dict[_Lane, list[Sequence]]) -> None:
        """No lane stays behind the least served of those that want more, so idleness earns no credit."""
        least: dict[int, int] = {}
        for lane in wanting:
            least[lane.priority] = min(lane.served, least.get(lane.priority, lane.served))
        for key, lane in list(self._lanes.items()):
            # A row costs a token in every step. Counting rows spares a loop over the decodes.
            lane.served = max(0, lane.served - least.get(lane.priority, lane.served)) + len(lane.running)
            if not lane.served and not lane.waiting:
                del self._lanes[key]

    def _at_limit(self, sequence: Sequence) -> bool:
        request = sequence.request
        return request.max_running is not None and self._rows[request.caller] >= request.max_running

    def _may_pass(self, sequence: Sequence) -> bool:
        blocked = self._blocked
        return blocked is None or _SMALL * _size(sequence) <= blocked.known - blocked.passed_by

    def _lane(self, sequence: Sequence) -> _Lane:
        return self._lanes[sequence.request.priority, sequence.request.caller]


def _size(sequence: Sequence) -> int:
    return min(sequence.limit, sequence.known + _SHORT_ANSWER)
