"""One generation call, from its arrival to its last delta. Reports fill it, and its transport reads it."""

import asyncio
import time
from collections.abc import Callable

from ..engine.request import Ending, Outcome, Request, Score
from .delta import Delta, Finish, FinishReason, Timing, Usage
from .errors import CallError, Code
from .model import ServedModel
from .pacer import Pacer
from .query import Query
from .transcript import Transcript


class Call:
    """Iterate over it for its deltas. Without a pacer it is unary, and yields nothing until it has ended."""

    # Set by `begin`. A call that is aborted while its prompt is tokenized never has them.
    request: Request | None = None
    _transcript: Transcript

    def __init__(self, request_id: str, pacer: Pacer | None, abort: Callable[[Request], None]) -> None:
        self.id = request_id
        self.usage = Usage()
        self.timing = Timing()
        self._loop = asyncio.get_running_loop()
        # Resolves to the number of slots that it freed, once it holds none.
        self.ended: asyncio.Future[int] = self._loop.create_future()
        self.reason: FinishReason | None = None  # once it has ended, unless with an error
        self.aborting = False
        self._arrived = time.monotonic()
        self._pacer = pacer
        self._abort = abort
        self._error: CallError | None = None
        self._stopped = False  # by a stop string, while the engine runs ahead
        self._needs_turn = False  # whether the next token must queue it in the pacer
        self._due = False
        self._reader: asyncio.Future[None] | None = None
        self._finished = False

    def begin(self, query: Query, request: Request, model: ServedModel) -> None:
        self.request = request
        self.usage.prompt_tokens = len(request.prompt)
        self._transcript = Transcript(query, request, model)
        self._eos_ids = frozenset() if query.ignore_eos else model.eos_ids

    def abort(self) -> None:
        """Asks for its end, which `ended` confirms."""
        if self.aborting or self.ended.done():
            return
        self.aborting = True
        if self.request is None:
            self.end(Ending(Outcome.ABORTED, freed_slots=0))
        else:
            self._abort(self.request)

    # What reports bring.

    def admit(self, cached_tokens: int) -> None:
        if self.timing.queued is None:  # After a preemption, it finds its own tokens in the cache.
            self.timing.queued = self._age()
            self.usage.cached_prompt_tokens = cached_tokens

    def add_prompt_scores(self, scores: list[Score]) -> None:
        self._transcript.prompt_scores += scores

    def add_token(self, token: int) -> None:
        """This runs for every token of every call: keep the common case to a few lines."""
        if self._stopped:
            return
        transcript = self._transcript
        transcript.ids.append(token)
        if self._needs_turn:
            assert self._pacer is not None
            self._needs_turn = False
            self._pacer.queue.append(self._wake)
        elif self.timing.first_token is None:
            self.timing.first_token = self._age()
            if self._pacer is not None:
                self._wake()
        if transcript.stops is not None and transcript.scan(token):
            self._stopped = True
            self.abort()

    def add_score(self, score: Score) -> None:
        self._transcript.scores.append(
            score
        )  # Any that follow a stop string have no id, and are never taken.

    def end(self, ending: Ending) -> None:
        ids = self._transcript.ids if self.request else []
        if self._stopped:
            self.reason = FinishReason.STOP
        elif self.request and ids and ids[-1] in self.request.stop_ids:
            self.reason = FinishReason.EOS if ids[-1] in self._eos_ids else FinishReason.STOP
        elif ending.outcome is Outcome.FAILED:
            self._error = CallError(Code.INTERNAL, f"generation failed: {ending.error[:300]}")
        else:
            self.reason = FinishReason.ABORTED if ending.outcome is Outcome.ABORTED else FinishReason.LENGTH
        self._conclude(ending.freed_slots)

    def fail(self, error: CallError) -> None:
        """Ends it without waiting for the engine, which may never answer."""
        self._error = error
        self._conclude(freed_slots=0)

    def _conclude(self, freed_slots: int) -> None:
        self.usage.generated_tokens = len(self._transcript.ids) if self.request else 0
        self.timing.total = self._age()
        self.ended.set_result(freed_slots)
        self._wake()

    # What its transport reads.

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Delta:
        if self._finished:
            raise StopAsyncIteration
        while not self.ended.done() and not (self._due and self._transcript.has_news):
            self._due = False
            self._reader = self._loop.create_future()
            await self._reader
        if self._error is not None:
            raise self._error

        ended = self.ended.done()
        delta = self._transcript.take(ended) if self.request else Delta()
        if self.request and self._transcript.has_news:
            await asyncio.sleep(0)  # A backlog of logprobs: let other calls have a turn.
        elif ended:
            self._finished = True
            delta.finish = self._finish()
        else:
            self._due = False
            self._needs_turn = True
        return delta

    def _finish(self) -> Finish:
        assert self.reason is not None
        if self.request is None:
            return Finish(self.reason, "", self.usage, self.timing, seed=None)
        stops, sampling = self._transcript.stops, self.request.sampling
        seed = sampling.seed if sampling.temperature else None
        return Finish(self.reason, stops.match if stops else "", self.usage, self.timing, seed)

    def _wake(self) -> None:
        self._due = True
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    def _age(self) -> float:
        return time.monotonic() - self._arrived
