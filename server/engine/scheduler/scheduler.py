"""Decides what each step computes, and owns the rows. The cache says what fits, and the policy who goes."""

from collections.abc import Iterable
from itertools import count

from ..cache.cache import Cache
from ..request import Ending, Load, Outcome, Report, Request
from .admission import Forecast, Headroom, OutputLengths
from .drafts import Speculation, accept_drafts
from .policy import Policy
from .step import Chunk, Sequence, Step, StepResult, advance_constraints
from .step_sizes import StepSizes


class Scheduler:
    def __init__(self, rows: int, sizes: StepSizes, cache: Cache, speculation: Speculation | None) -> None:
        self._sizes = sizes
        self._cache = cache
        self._speculation = speculation
        self._lengths = OutputLengths()
        self._headroom = Headroom(cache.total_slots)
        self._free_rows = list(reversed(range(rows)))
        self._arrivals = count()
        self._live: dict[Request, Sequence] = {}
        self._running: dict[Sequence, None] = {}  # in order of admission
        self._policy = Policy()  # it keeps those that wait
        self._forecast: Forecast | None = None  # of the plan being made, from its first admission on
        self._report = Report()

    @property
    def idle(self) -> bool:
        return not self._live

    @property
    def has_waiting(self) -> bool:
        return self._policy.waiting > 0

    @property
    def has_endings(self) -> bool:
        return bool(self._report.endings)

    def take_report(self) -> Report:
        report, self._report, cache = self._report, Report(), self._cache
        slots = cache.total_slots, cache.free_slots, cache.cached_slots
        report.load = Load(len(self._running), self._policy.waiting, *slots)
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
            all_decode = len(decodes) == len(self._running)
            prefills = [] if all_decode else [s for s in self._running if not s.decoding]
            if self._cache.can_continue(decodes, prefills):
                break
            victim = max(decodes + prefills, key=self._policy.rank)
            self._headroom.update(preempted=len(victim.slots) - self._cache.shared_tokens(victim))
            self._preempt(victim)

        step = Step(decodes)
        self._cache.reserve_decodes(decodes)
        for sequence in decodes:
            sequence.known += 1
        size, prefilled, self._forecast = self._step_size(len(decodes), prefills), 0, None
        for sequence in self._policy.turns(prefills):
            if sequence.row >= 0 or self._admit(step, sequence, size - prefilled):
                prefilled += self._add_chunk(step, sequence, size - prefilled - len(step.decodes))
        self._headroom.update(computed=len(step.decodes) + prefilled)
        if self._speculation is not None:
            self._speculation.plan(step, self._cache)
        return step if step.decodes or step.chunks else None

    def commit(self, result: StepResult) -> None:
        """Takes a finished step's tokens. Those of sequences that have ended since its launch are dropped."""
        report, live, constrained = self._report, self._live, []
        for sequence, scores in result.prompt_scores.items():
            if live.get(sequence.request) is sequence:
                report.prompt_scores.setdefault(sequence.request, []).extend(scores)
        report.vectors |= {s.request: v for s, v in result.vectors.items() if live.get(s.request) is s}
        accept_drafts(result, live, self._cache, report)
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
        for sequence, error in advance_constraints(constrained, result).items():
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

    def _step_size(self, decodes: int, prefills: list[Sequence]) -> int:
        if not prefills and not self._policy.waiting:
            return decodes
        least = max(map(self._cache.least_chunk, self._policy.heads() + prefills), default=0)
        return self._sizes.choose(decodes, *self._policy.backlog(prefills), least)

    def _admit(self, step: Step, head: Sequence, tokens: int) -> bool:
        """Starts it if it can, if need be in the place of others. `tokens` are for it and the decodes."""
        cache, policy = self._cache, self._policy
        while True:
            # If all of a step is decodes, the request that gives up its row gives up a token too.
            budget = tokens - len(step.decodes) + (not self._free_rows and not step.chunks)
            in_flight = head.known > len(head.tokens)
            if in_flight or budget < cache.least_chunk(head) or not (self._free_rows or policy.victim(head)):
                policy.close()
                return False
            self._forecast = self._forecast or Forecast(self._running, cache, self._lengths)
            ready = cache.match(head, head.reusable)
            fits = self._forecast.add(head, self._headroom.slots)
            if ready and fits and self._free_rows:
                break
            self._forecast.drop_last()
            victim = self._find_victim(head, ready, fits)
            cache.unmatch(head)
            if victim is None:
                return False
            if victim in step.decodes:  # It has no chunk yet, as its turn is later.
                step.decodes.remove(victim)
                cache.cancel_decode(victim)
                victim.known -= 1
            self._preempt(victim)
            self._forecast = None
        cache.start(head)
        policy.start(head)
        self._sizes.record(head)
        self._running[head], head.row = None, self._free_rows.pop()
        step.admitted.append(Chunk(head, 0, head.computed))
        self._report.admitted[head.request] = head.computed
        return True

    def _find_victim(self, head: Sequence, ready: bool, fits: bool) -> Sequence | None:
        """Who must stop for it to start. If nobody, the policy learns whether others may pass it."""
        policy, victim = self._policy, self._policy.victim(head)
        if not fits:
            peers = [s for s in self._running if not policy.outranks(head, s)] if victim else []
            if victim and Forecast(peers, self._cache, self._lengths).add(head, self._headroom.slots):
                return victim
            policy.block(head)
        elif ready:
            return victim
        elif head.awaits is None:
            policy.close()
        elif policy.outranks(head, head.awaits):  # whose turn might never come
            return head.awaits
        return None

    def _add_chunk(self, step: Step, sequence: Sequence, budget: int) -> int:
        start = sequence.computed
        end = start + self._cache.reserve(sequence, budget)
        if end > start:
            step.chunks.append(Chunk(sequence, start, end))
            self._policy.charge(sequence, end - start)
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
            self._policy.dequeue(sequence)
            return
        self._policy.stop(sequence)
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
        self._policy.enqueue(sequence)
