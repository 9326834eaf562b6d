"""One generation call, from its arrival to its last delta. Reports fill it, and its transport reads it."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from ..engine.request import Accepted, Ending, Outcome, Request, Score
from ..errors import CallError, Code, quote, server_fault
from ..security import SERVER, Caller
from ..telemetry.record import Generation
from .delta import Delta, Finish, FinishReason, Timing, Usage
from .ledger import TOKEN_BYTES, Hold
from .model import ServedModel
from .pacer import Pacer
from .query import Query
from .transcript import Transcript

log = logging.getLogger(__name__)

# How far a stream's reader may fall behind, in tokens. Each logprob that comes with one counts as another.
STREAM_BUFFER = 65_536


class _Cut(Enum):
    """Why a call has asked for its own end. The engine runs ahead, so tokens still come, and one of them
    may replace the reason with a later one of this list."""

    CALLER = auto()  # it sent Abort, or left
    OVERFLOW = auto()  # its reader fell too far behind
    STOP_STRING = auto()  # the tokens that follow are dropped


class _Delivery(Enum):
    """A stream goes round the first three, once for each message. An ended call's reader waits for none."""

    WAITING = auto()  # for its first token, or for its turn in the pacer
    DUE = auto()  # its reader may take what is new
    CAUGHT_UP = auto()  # the next token queues it in the pacer
    FINISHED = auto()  # its reader has had the last delta


# Reading a member from its class would double the time that a token takes.
_STOP_STRING = _Cut.STOP_STRING
_WAITING, _DUE, _CAUGHT_UP, _FINISHED = _Delivery


class Call:
    """Iterate over it for its deltas. Without a pacer it is unary, and yields nothing until it has ended."""

    # Set by `begin`. A call that is aborted while its prompt is tokenized never has them.
    request: Request | None = None
    _transcript: Transcript
    unstarted = 0  # further requests of its own that have yet to be admitted

    def __init__(
        self,
        caller: Caller,
        request_id: str,
        priority: int,
        hold: Hold,
        pacer: Pacer | None,
        abort: Callable[[Request], None],
    ) -> None:
        self.caller = caller
        self.id = request_id
        self.priority = priority
        self.running = False  # whether it has a row
        self.usage = Usage()
        self.timing = Timing()
        self._loop = asyncio.get_running_loop()
        # Resolves to the number of slots that it freed, once it holds none.
        self.ended: asyncio.Future[int] = self._loop.create_future()
        self.reason: FinishReason | None = None  # once it has ended, unless with an error
        self.aborted_at: float | None = None  # its age when its caller aborted it, or left
        self._arrived = time.monotonic()
        self._submitted_at: float | None = None
        self._preempted_at: list[float] = []
        self._hold = hold
        self._pacer = pacer
        self._abort = abort
        self._error: CallError | None = None
        self._cut: _Cut | None = None
        self._delivery = _WAITING
        self._mark = 1  # the next count of tokens that needs a look: the first, then one too many unread
        self._reader: asyncio.Future[None] | None = None

    def begin(self, query: Query, request: Request, model: ServedModel) -> None:
        self.request = request
        self._submitted_at = self.age()
        self.usage.prompt_tokens = len(request.prompt)
        self._score_size = request.score_size
        self._transcript = Transcript(query, request, model)
        self._eos_ids = frozenset() if query.ignore_eos else model.eos_ids

    @property
    def aborting(self) -> bool:
        return self._cut is not None

    def usage_so_far(self) -> Usage:
        return replace(self.usage, generated_tokens=len(self._transcript.ids) if self.request else 0)

    def abort(self) -> None:
        """Asks for its end, which `ended` confirms."""
        if not self.aborting and not self.ended.done():
            self._cut_short(_Cut.CALLER)

    def _cut_short(self, cut: _Cut) -> None:
        asked, self._cut = self.aborting, cut
        if asked or self.ended.done():
            return
        if cut is not _STOP_STRING:
            self.aborted_at = self.age()
        if not self._leave_engine():
            self.end(Ending(Outcome.ABORTED, freed_slots=0))

    def _leave_engine(self) -> bool:
        """Returns whether the engine will report an ending."""
        if self.request is not None:
            self._abort(self.request)
        return self.request is not None

    # What reports bring.

    def admit(self, cached_tokens: int) -> None:
        self.running = True
        if self.timing.queued is None:  # After a preemption, it finds its own tokens in the cache.
            self.timing.queued = self.age()
            self.usage.cached_prompt_tokens = cached_tokens

    def preempt(self) -> None:
        self.running = False
        self.usage.preemptions += 1
        self._preempted_at.append(self.age())

    def add_prompt_scores(self, scores: list[Score]) -> None:
        self._transcript.prompt_scores += scores
        self._hold.count_logprobs(len(scores) * self._score_size)

    def add_accepted(self, accepted: Accepted) -> None:
        self.usage.draft_tokens += accepted.drafted
        for token in accepted.tokens:
            self.usage.accepted_draft_tokens += self._cut is not _STOP_STRING
            self.add_token(token)
        for score in accepted.scores:
            self.add_score(score)

    def add_token(self, token: int) -> None:
        """This runs for every token of every call: keep the common case to a few lines."""
        if self._cut is _STOP_STRING:
            return
        transcript = self._transcript
        transcript.ids.append(token)
        if self._delivery is _CAUGHT_UP:
            assert self._pacer is not None
            self._delivery = _WAITING
            self._pacer.queue.append(self._wake)
        elif len(transcript.ids) >= self._mark:
            self._reach_mark()
        if transcript.stops is not None and transcript.scan(token):
            self._cut_short(_STOP_STRING)

    def _reach_mark(self) -> None:
        assert self.request is not None
        if self.timing.first_token is not None:
            self._cut_short(_Cut.OVERFLOW)
            return
        self.timing.first_token = self.age()
        if self._pacer is None:
            self._mark = sys.maxsize
        else:
            self._mark += STREAM_BUFFER // (1 + self._score_size if self.request.logprobs else 1)
            self._wake()

    def add_score(self, score: Score) -> None:
        # Any that follow a stop string have no id, and are never taken.
        self._transcript.scores.append(score)
        self._hold.count_logprobs(self._score_size)

    def end_request(self, request: Request, ending: Ending) -> Ending | None:
        """The call's own ending, if that was its last request."""
        return ending

    def end(self, ending: Ending) -> None:
        ids = self._transcript.ids if self.request else []
        if self._cut is _STOP_STRING:
            self.reason = FinishReason.STOP
        elif self.request and ids and ids[-1] in self.request.stop_ids:
            self.reason = FinishReason.EOS if ids[-1] in self._eos_ids else FinishReason.STOP
        elif ending.outcome is Outcome.FAILED:
            self._error = self._transcript.constraint_error if self.request else None
            if self.caller is SERVER:
                self._error = CallError(Code.INTERNAL, ending.error)
            elif self._error is None:  # A step's error is its whole batch's, and may quote another caller.
                log.error("Request %s failed: %s", quote(self.id), ending.error)
                self._error = server_fault()
        elif ending.outcome is Outcome.ABORTED and self._cut is _Cut.OVERFLOW:
            problem = f"the reader fell behind by more than the stream's buffer of {STREAM_BUFFER} tokens"
            self._error = CallError(Code.RESOURCE_EXHAUSTED, f"{problem} and logprobs: read faster")
        else:
            self.reason = FinishReason.ABORTED if ending.outcome is Outcome.ABORTED else FinishReason.LENGTH
        self._conclude(ending.freed_slots)

    def fail(self, error: CallError) -> None:
        """Ends it without waiting for the engine, which may never answer."""
        self._error = error
        self._conclude(freed_slots=0)
        self._leave_engine()

    def _conclude(self, freed_slots: int) -> None:
        self.usage.generated_tokens = len(self._transcript.ids) if self.request else 0
        self.timing.total = self.age()
        self._hold.count_answer(self.usage.generated_tokens * TOKEN_BYTES)  # The engine bounded them so far.
        self.ended.set_result(freed_slots)
        self._wake()

    # What its transport reads.

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Delta:
        if self._delivery is _FINISHED:
            raise StopAsyncIteration
        while not self.ended.done() and not (self._delivery is _DUE and self._transcript.has_news):
            if self._delivery is _DUE:
                self._delivery = _WAITING
            self._reader = self._loop.create_future()
            await self._reader
        if self._error is not None:
            raise self._error

        ended = self.ended.done()
        delta = self._transcript.take(ended) if self.request else Delta()
        self._mark += len(delta.token_ids)
        if self._pacer and (scores := len(delta.logprobs) + len(delta.prompt_logprobs)):
            self._hold.count_logprobs(-scores * self._score_size)  # A unary call's transport keeps them.
        if self.request and self._transcript.has_news:
            await asyncio.sleep(0)  # A backlog of logprobs: let other calls have a turn.
        elif ended:
            self._delivery = _FINISHED
            delta.finish = self._finish()
        else:
            self._delivery = _CAUGHT_UP
        if self.request and (check := self._transcript.check):
            try:
                await check.add(delta.text, delta.tool_calls, whole=bool(delta.finish and delta.finish.whole))
            except CallError as error:
                self._error, self.reason = error, None
                raise
        return delta

    def _finish(self) -> Finish:
        assert self.reason is not None
        if self.request is None:
            return Finish(self.reason, "", self.usage, self.timing, seed=None)
        self.reason = self._transcript.finish_reason(self.reason)
        self.usage.reasoning_tokens = self._transcript.reasoning_tokens
        stops, sampling = self._transcript.stops, self.request.sampling
        seed = sampling.seed if sampling.temperature else None
        broke = self.reason is FinishReason.STOP and self._transcript.stop_broke_constraint()
        return Finish(self.reason, stops.match if stops else "", self.usage, self.timing, seed, broke)

    def summary(self, operation: str) -> Generation | None:
        """For telemetry, once its transport leaves. None if it was refused or left before it was queued."""
        finished = self._delivery is _FINISHED
        if self._submitted_at is None and not finished:
            return None
        return Generation(
            request_id=self.id,
            operation=operation,
            finish_reason=self.reason.name.lower() if self.reason and finished else "",
            error=self._error.code.name if self._error else "",
            arrived=self._arrived,
            submitted=self._submitted_at,
            admitted=self.timing.queued,
            first_token=self.timing.first_token,
            total=self.age() if self.timing.total is None else self.timing.total,
            preempted=self._preempted_at,
            aborted=self.aborted_at,
            prompt_tokens=self.usage.prompt_tokens,
            cached_prompt_tokens=self.usage.cached_prompt_tokens,
            generated_tokens=len(self._transcript.ids) if self.request else 0,
            draft_tokens=self.usage.draft_tokens,
            accepted_draft_tokens=self.usage.accepted_draft_tokens,
            max_new_tokens=self.request.max_new_tokens if self.request else None,
            temperature=self.request.sampling.temperature if self.request else None,
        )

    def _wake(self) -> None:
        if self._delivery is _WAITING:  # Its turn in the pacer may come after its end.
            self._delivery = _DUE
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    def age(self) -> float:
        return time.monotonic() - self._arrived
