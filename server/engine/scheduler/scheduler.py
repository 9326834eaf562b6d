"""Decides what each step computes, and owns the rows. It knows no device, and asks the cache what fits."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from ..cache.cache import Cache
from ..request import Ending, Load, Outcome, Report, Request
from .admission import Forecast, Headroom, OutputLengths
from .step import Chunk, Sequence, Step, StepResult, advance_constraints

_RANK = attrgetter("rank")
_SHORT_STEP = 1024  # tokens: long enough to keep a GPU's matrix units busy
_TILE = 256  # step sizes that are multiples of this waste no part of a GEMM's tiles


@dataclass(frozen=True)
class Limits:
    rows: int
    step_tokens: int


class Scheduler:
    def __init__(self, limits: Limits, cache: Cache) -> None:
        self._limits = limits
        self._cache = cache
        self._lengths = OutputLengths()
        self._headroom = Headroom(cache.total_slots)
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

    def take_report(self) -> Report:
        report, self._report, cache = self._report, Report(), self._cache
        slots = cache.total_slots, cache.free_slots, cache.cached_slots
        report.load = Load(len(self._running), len(self._waiting), *slots)
        return report

    def submit(self, request: Request) -> None:
        self._enqueue(Sequence.of(request, next(self._arrivals), self._cache.memory))

    def abort(self, request: Request) -> None:
        if sequence := self._live.get(request):
            self._end(sequence, Outcome.ABORTED)

    def plan(self) -> Step | None:
        """Allocates the next step, which must be launched before anything else here is called."""
        # Preemption comes first: a victim must not leave slots in the cache that this plan was to fill.
        for sequence in self._cache.begin_step(self._running):
            if sequence.known < sequence.limit:
                self._preempt(sequence)
        while True:
            decodes = [s for s in self._running if s.decoding and s.known < s.limit]
            prefills = [s for s in self._running if not s.decoding]
            if self._cache.can_continue(decodes, prefills):
                break
            victim = max(decodes + prefills, key=_RANK)
            self._headroom.update(preempted=len(victim.slots) - self._cache.shared_tokens(victim))
            self._preempt(victim)

        step = Step(decodes)
        self._cache.reserve_decodes(decodes)
        for sequence in decodes:
            sequence.known += 1
        backlog = sum(s.known - s.computed for s in prefills) + self._waiting_tokens
        budget = self._step_size(len(decodes), backlog) - len(decodes)
        for sequence in prefills:
            if budget > 0:
                budget -= self._add_chunk(step, sequence, budget)
        self._admit(step, budget)
        self._headroom.update(computed=len(decodes) + sum(end - start for _, start, end in step.chunks))
        return step if step.decodes or step.chunks else None

    def commit(self, result: StepResult) -> None:
        """Takes a finished step's tokens. Those of sequences that have ended since its launch are dropped."""
        report, live, constrained = self._report, self._live, []
        for sequence, scores in result.prompt_scores.items():
            if live.get(sequence.request) is sequence:
                report.prompt_scores.setdefault(sequence.request, []).extend(scores)
        for sequence, token in result.tokens.items():
            request = sequence.request
            if live.get(request) is not sequence:
                continue
            if token < 0:
                self._retry_or_fail(sequence)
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
                constrained.append(sequence)
        for sequence, error in advance_constraints(constrained).items():
            self._end(sequence, Outcome.FAILED, error)

    def fail(self, steps: Iterable[Step], error: str) -> None:
        """Ends the requests of steps that will never finish, and forgets all that those may have written."""
        for step in steps:
            for sequence in step.decodes + [chunk.sequence for chunk in step.chunks]:
                if self._live.get(sequence.request) is sequence:
                    self._end(sequence, Outcome.FAILED, error)
        for sequence in list(self._running):
            self._preempt(sequence)
        self._cache.clear()

    def fail_all(self, error: str) -> None:
        for sequence in list(self._live.values()):
            self._end(sequence, Outcome.FAILED, error)

    def _step_size(self, decodes: int, backlog: int) -> int:
        """Long steps stall the streams that are decoding, so they are kept for a deep backlog of prompts."""
        if decodes == 0:
            return self._limits.step_tokens
        least = self._cache.least_chunk(self._waiting[0]) if self._waiting else 0
        wanted = max(_SHORT_STEP, decodes + max(decodes, backlog // 4, least))
        return min(self._limits.step_tokens, wanted + -wanted % _TILE)

    def _admit(self, step: Step, budget: int) -> None:
        cache, forecast = self._cache, None
        while self._waiting and self._free_rows:
            head = self._waiting[0]
            if budget < cache.least_chunk(head) or head.known > len(head.tokens):  # a token is in flight
                return
            forecast = forecast or Forecast(self._running, cache, self._lengths)
            if not cache.match(head, head.reusable):
                return
            if not forecast.fits(head, self._headroom.slots) and self._running:
                cache.unmatch(head)
                return
            cache.start(head)
            self._dequeue(head)
            self._running[head], head.row = None, self._free_rows.pop()
            step.admitted.append(Chunk(head, 0, head.computed))
            self._report.admitted[head.request] = head.computed
            budget -= self._add_chunk(step, head, budget)

    def _add_chunk(self, step: Step, sequence: Sequence, budget: int) -> int:
        start = sequence.computed
        end = start + self._cache.reserve(sequence, budget)
        if end > start:
            step.chunks.append(Chunk(sequence, start, end))
        if sequence.request.prompt_logprobs:
            scored = min(end, sequence.prompt_length - 1)
            if scored > sequence.scored:
                step.scored.append(Chunk(sequence, sequence.scored, scored))
                sequence.scored = scored
        if end == sequence.known:
            step.completed.append(sequence)
            sequence.decoding = True
            sequence.known += 1
        return end - start

    def _retry_or_fail(self, sequence: Sequence) -> None:
        if self._cache.distrust(sequence):
            self._stop(sequence, resumable=False)
            self._enqueue(sequence.anew(self._cache.memory))
            self._report.preempted.append(sequence.request)
        else:
            self._end(sequence, Outcome.FAILED, "no token could be chosen: the logits are NaN or all masked")

    def _stop(self, sequence: Sequence, resumable: bool) -> None:
        """The one place where a sequence leaves its row and its memory, or the queue."""
        if sequence.row < 0:
            self._dequeue(sequence)
            return
        self._cache.release(sequence, resumable)
        self._free_rows.append(sequence.row)
        del self._running[sequence]
        sequence.row, sequence.decoding = -1, False

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence, resumable=True)
        self._enqueue(sequence)
        self._report.preempted.append(sequence.request)

    def _end(self, sequence: Sequence, outcome: Outcome, error: str = "") -> None:
        before = self._cache.free_slots
        self._stop(sequence, resumable=outcome in (Outcome.STOP_ID, Outcome.LENGTH))
        del self._live[sequence.request]
        self._lengths.record(sequence)
        self._report.endings[sequence.request] = Ending(outcome, self._cache.free_slots - before, error)

    def _enqueue(self, sequence: Sequence) -> None:
        self._live[sequence.request] = sequence
        insort(self._waiting, sequence, key=_RANK)
        self._waiting_tokens += sequence.prompt_length

    def _dequeue(self, sequence: Sequence) -> None:
        del self._waiting[bisect_left(self._waiting, sequence.rank, key=_RANK)]
        self._waiting_tokens -= sequence.prompt_length
