"""Decides what each step computes, and owns every row and slot. It knows no device.

Always: unowned + tree-owned + private slots = the pool, and the running requests' known tokens fit it.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from ..cache.prefix_tree import PrefixTree
from ..cache.slots import SlotPool
from ..request import Ending, Load, Outcome, Report, Request
from .admission import Forecast, Headroom, OutputLengths
from .step import Chunk, Sequence, Step, StepResult

_RANK = attrgetter("rank")
_SHORT_STEP = 1024  # tokens: long enough to keep a GPU's matrix units busy
_TILE = 256  # step sizes that are multiples of this waste no part of a matrix product's tiles


@dataclass(frozen=True)
class Limits:
    slots: int
    rows: int
    step_tokens: int
    prefix_cache: bool = True
    start_token: int | None = None  # an encoder-decoder's: it follows the prompt, which cannot be chunked


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool = SlotPool(limits.slots)
        self._tree = PrefixTree()
        self._lengths = OutputLengths()
        self._headroom = Headroom(limits.slots)
        self._free_rows = list(reversed(range(limits.rows)))
        self._arrivals = count()
        self._live: dict[Request, Sequence] = {}
        self._running: dict[Sequence, None] = {}  # in order of admission
        self._waiting: list[Sequence] = []  # in order of rank
        self._waiting_tokens = 0
        self._report = Report()

    @property
    def idle(self) -> bool:
        return not self._live

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def has_endings(self) -> bool:
        return bool(self._report.endings)

    @property
    def _available(self) -> int:
        return len(self._pool) + self._tree.unlocked_slots

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        cached = self._tree.unlocked_slots
        report.load = Load(len(self._running), len(self._waiting), self._pool.size, self._available, cached)
        return report

    def submit(self, request: Request) -> None:
        tokens, encoded = array("i", request.prompt), 0
        if self._limits.start_token is not None:
            encoded = len(tokens)
            tokens.append(self._limits.start_token)
        # A request that only scores its prompt also samples a token, which `commit` drops.
        limit = len(tokens) + max(1, request.max_new_tokens)
        sequence = Sequence(
            request, next(self._arrivals), tokens, len(tokens), encoded, len(tokens), limit, self._tree.root
        )
        self._live[request] = sequence
        self._enqueue(sequence)

    def abort(self, request: Request) -> None:
        if sequence := self._live.get(request):
            self._end(sequence, Outcome.ABORTED)

    def plan(self) -> Step | None:
        """Allocates the next step, which must be launched before anything else here is called."""
        # Preemption comes first: a victim must not leave slots in the tree that this plan was to fill.
        while True:
            decodes = [s for s in self._running if s.decoding and s.known < s.limit]
            prefills = [s for s in self._running if not s.decoding]
            owed = sum(s.known - len(s.slots) for s in prefills)
            if len(decodes) + owed <= self._available:
                break
            victim = max(decodes + prefills, key=_RANK)
            self._headroom.update(preempted=len(victim.slots) - victim.node.shared_depth())
            self._preempt(victim)

        step = Step(decodes)
        for sequence, slot in zip(decodes, self._allocate(len(decodes)), strict=True):
            sequence.slots.append(slot)
            sequence.known += 1
        budget = self._step_size(len(decodes), owed + self._waiting_tokens) - len(decodes)
        for sequence in prefills:
            if budget > 0:
                budget -= self._add_chunk(step, sequence, budget)
        self._admit(step, budget)
        self._headroom.update(computed=len(decodes) + sum(end - start for _, start, end in step.chunks))
        return step if step.decodes or step.chunks else None

    def commit(self, result: StepResult) -> None:
        """Takes a finished step's tokens. Those of requests that have ended since its launch are dropped."""
        report, live = self._report, self._live
        for sequence, scores in result.prompt_scores.items():
            if sequence.request in live:
                report.prompt_scores.setdefault(sequence.request, []).extend(scores)
        for sequence, token in result.tokens.items():
            request = sequence.request
            if request not in live:
                continue
            if token < 0:
                self._end(
                    sequence, Outcome.FAILED, "no token could be chosen: the logits are NaN or all masked"
                )
                continue
            if request.max_new_tokens == 0:
                self._end(sequence, Outcome.LENGTH)
                continue
            sequence.tokens.append(token)
            report.tokens[request] = token
            if request.logprobs:
                report.scores[request] = result.scores[sequence]
            if token in request.stop_ids:
                self._end(sequence, Outcome.STOP_ID)
            elif len(sequence.tokens) == sequence.limit:
                self._end(sequence, Outcome.LENGTH)
            elif request.constraint is not None:
                try:
                    request.constraint.advance(token)
                except Exception as error:
                    self._end(sequence, Outcome.FAILED, str(error))

    def fail(self, steps: Iterable[Step], error: str) -> None:
        """Ends the requests of steps that will never finish, and forgets all that those may have written."""
        for step in steps:
            for sequence in step.decodes + [chunk.sequence for chunk in step.chunks]:
                if sequence.request in self._live:
                    self._end(sequence, Outcome.FAILED, error)
        for sequence in list(self._running):
            self._preempt(sequence)
        self._pool.give(self._tree.evict(self._tree.unlocked_slots))

    def fail_all(self, error: str) -> None:
        for sequence in list(self._live.values()):
            self._end(sequence, Outcome.FAILED, error)

    def _step_size(self, decodes: int, backlog: int) -> int:
        """Long steps stall the streams that are decoding, so they are kept for a deep backlog of prompts."""
        if decodes == 0 or self._limits.start_token is not None:
            return self._limits.step_tokens
        wanted = max(_SHORT_STEP, decodes + max(decodes, backlog // 4))
        return min(self._limits.step_tokens, wanted + -wanted % _TILE)

    def _admit(self, step: Step, budget: int) -> None:
        forecast = None
        while self._waiting and self._free_rows:
            head = self._waiting[0]
            if budget <= head.encoded or head.known > len(head.tokens):  # the latter: a token is in flight
                return
            forecast = forecast or Forecast(self._running, self._tree.shared_slots, self._lengths)
            owes_scores = head.request.prompt_logprobs and head.scored < head.prompt_length - 1
            reusable = head.scored if owes_scores else head.known - 1
            head.node = self._tree.descend(head.node, head.request.cache_salt, head.tokens, reusable)
            if forecast.peak_with(head) + self._headroom.slots > self._pool.size and self._running:
                self._tree.release(head.node)
                head.node = self._tree.root
                return
            self._dequeue(head)
            self._running[head] = None
            head.row, head.slots = self._free_rows.pop(), head.node.path_slots()
            step.admitted.append(Chunk(head, 0, len(head.slots)))
            self._report.admitted[head.request] = len(head.slots)
            budget -= self._add_chunk(step, head, budget)

    def _add_chunk(self, step: Step, sequence: Sequence, budget: int) -> int:
        start = len(sequence.slots)
        end = min(sequence.known, start + budget)
        sequence.slots.extend(self._allocate(end - start))
        step.chunks.append(Chunk(sequence, start, end))
        if sequence.request.prompt_logprobs:
            scored = min(end, sequence.prompt_length - 1)
            if scored > sequence.scored:
                step.scored.append(Chunk(sequence, sequence.scored, scored))
                sequence.scored = scored
        # Published now, so that the rest of a burst shares it. A row that has once recomputed a cached
        # token keeps its copies private from there on.
        if self._limits.prefix_cache and sequence.node.depth == start:
            salt = sequence.request.cache_salt
            sequence.node = self._tree.extend(sequence.node, salt, sequence.tokens, sequence.slots, end)
        if end == sequence.known:
            step.completed.append(sequence)
            sequence.decoding = True
            sequence.known += 1
        return end - start

    def _allocate(self, count: int) -> "array[int]":
        if count > len(self._pool):
            self._pool.give(self._tree.evict(count - len(self._pool)))
        return self._pool.take(count)

    def _release(self, sequence: Sequence) -> None:
        """The one place that frees a row and its slots. What was computed stays cached."""
        node, slots = sequence.node, sequence.slots
        if self._limits.prefix_cache:
            salt, end = sequence.request.cache_salt, min(len(slots), len(sequence.tokens))
            published = node.depth
            node = self._tree.descend(node, salt, sequence.tokens, end)
            self._pool.give(slots[published : node.depth])  # copies of what the tree has
            node = self._tree.extend(node, salt, sequence.tokens, slots, end)
        self._pool.give(slots[node.depth :])
        self._tree.release(node)
        self._free_rows.append(sequence.row)
        del self._running[sequence]
        sequence.node, sequence.slots, sequence.row, sequence.decoding = (
            self._tree.root,
            array("i"),
            -1,
            False,
        )

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._enqueue(sequence)
        self._report.preempted.append(sequence.request)

    def _end(self, sequence: Sequence, outcome: Outcome, error: str = "") -> None:
        before = self._available
        if sequence.row >= 0:
            self._release(sequence)
        else:
            self._dequeue(sequence)
        del self._live[sequence.request]
        self._lengths.record(sequence)
        self._report.endings[sequence.request] = Ending(outcome, self._available - before, error)

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self._waiting, sequence, key=_RANK)
        self._waiting_tokens += sequence.prompt_length

    def _dequeue(self, sequence: Sequence) -> None:
        del self._waiting[bisect_left(self._waiting, sequence.rank, key=_RANK)]
        self._waiting_tokens -= sequence.prompt_length
