"""The front of the engine: starts calls, hands them their part of each report, and ends them."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, cast

from .. import limits
from ..engine.request import Load, Outcome, Report, Request
from ..errors import CallError, Code, overloaded, quote
from ..security import SERVER, Caller
from ..telemetry.record import Levels, Record
from ..telemetry.telemetry import Telemetry
from . import pooling, validation
from .backlog import Backlog, guess_tokens
from .call import Call
from .delta import FinishReason, Usage
from .ledger import Hold, Ledger
from .model import ServedModel
from .pacer import Pacer
from .pooling import PoolingCall, PoolingQuery, Vectors
from .query import Query, Tokens
from .workload import Workload

if TYPE_CHECKING:
    from ..engine.engine import Engine

log = logging.getLogger(__name__)


class State(Enum):
    LOADING = auto()
    SERVING = auto()
    DRAINING = auto()
    FAILED = auto()


class Generator:
    """It exists before the model does, so that transports can say that it is loading."""

    _engine: "Engine"  # set by `attach`

    def __init__(self, name: str, max_waiting: int) -> None:
        self.name = name
        self.telemetry = Telemetry(name)
        self.state = State.LOADING
        self.detail = f"loading {name}"
        self.model: ServedModel | None = None
        self.load = Load(0, 0, 0, 0, 0)
        self.watchers: list[Callable[[State], None]] = []
        self.workload = Workload()
        self.last_arrival = float("-inf")  # by time.monotonic(), whether or not the call was taken
        self.ledger = Ledger()
        self._backlog = Backlog(max_waiting)
        self.pacer = Pacer(lambda: self._engine.working)
        # Live calls. Their own caller may abort them, and may not reuse their ids.
        self._by_id: dict[tuple[Caller, str], Call] = {}
        self._by_request: dict[Request, Call] = {}  # those that the engine has yet to end

    # Calls.

    def generate(
        self, caller: Caller, queries: Sequence[Query], stream: bool, hold: Hold, record: Record
    ) -> AbstractAsyncContextManager[list[Call]]:
        """Gives a call for each query, once all are queued. Leaving the block, in any way, frees their slots.

        Neighbours that have the very same `input` are choices of one prompt, and differ only in id and seed.
        """
        self._arrive()
        return self._run(caller, queries, stream, hold, record)

    async def pool(
        self, caller: Caller, query: PoolingQuery, hold: Hold, record: Record
    ) -> tuple[Vectors, Usage]:
        """A vector for each text, or a logit for each document. Cancelling this frees their slots."""
        self._arrive()
        return await self._pool(caller, query, hold, record)

    async def abort(self, caller: Caller, request_id: str) -> int | None:
        """Returns how many slots it freed, once they are free. None, if this did not end a call."""
        limits.check_request_id(request_id)
        call = self._by_id.get((caller, request_id))
        if call is None:
            return None
        first = not call.aborting
        call.abort()
        freed_slots = await asyncio.shield(call.ended)
        return freed_slots if first and call.reason is FinishReason.ABORTED else None

    def live_calls(self, caller: Caller) -> list[Call]:
        """The oldest first."""
        return [call for (whose, _), call in self._by_id.items() if whose == caller and not call.ended.done()]

    def loaded_model(self) -> ServedModel:
        if self.model is None:
            raise self._unavailable()
        return self.model

    def levels(self) -> Levels:
        load, tokens = self.load, self._backlog.tokens
        return Levels(
            load.running, load.waiting, tokens, load.total_slots, load.free_slots, load.cached_slots
        )

    @asynccontextmanager
    async def _run(
        self, caller: Caller, queries: Sequence[Query], stream: bool, hold: Hold, record: Record | None
    ) -> AsyncIterator[list[Call]]:
        model = self.loaded_model()
        calls: dict[Call, Query] = {}
        try:
            for query in queries:
                request_id = self._choose_id(caller, query.request_id, record)
                validation.check_query(query, model)
                query.priority = caller.allowed_priority(query.priority)
                pacer = self.pacer if stream else None
                call = Call(caller, request_id, query.priority, hold, pacer, self._engine.abort)
                self._by_id[caller, request_id] = call
                calls[call] = query
                self.pacer.arrivals += 1
            await self._submit(caller, calls, hold, model)
            yield list(calls)
        finally:
            for call, query in calls.items():
                call.abort()
                self._release_id(call)
                if call.request is None:  # Otherwise the engine has it, until it reports its start or end.
                    self._backlog.release(call)
                if record is not None and (
                    summary := call.summary("chat" if query.chat else "text_completion")
                ):
                    record.generations.append(summary)

    async def _pool(
        self, caller: Caller, query: PoolingQuery, hold: Hold, record: Record | None
    ) -> tuple[Vectors, Usage]:
        model, request_id = self.loaded_model(), self._choose_id(caller, query.request_id, record)
        tokens = pooling.check(query, model)
        call = self._by_id[caller, request_id] = PoolingCall(
            caller, request_id, query, hold, self._engine.abort
        )
        try:
            self._queue({call: tokens}, caller, call.priority)
            async for prompts in pooling.prompts(query, model):
                if call.ending:
                    break
                for request in call.add(prompts):
                    self._by_request[request] = call
                    self._engine.submit(request)
            return await call.vectors(model), call.usage
        finally:
            call.abort()
            self._release_id(call)
            self._backlog.release(call)
            if record is not None and (summary := call.summary("rerank" if query.query else "embeddings")):
                record.generations.append(summary)

    def _arrive(self) -> None:
        self.last_arrival = time.monotonic()
        if self.state is not State.SERVING:
            raise self._unavailable()

    def _choose_id(self, caller: Caller, given: str, record: Record | None) -> str:
        request_id = limits.choose_request_id(given)
        if record is not None:
            record.request_id = record.request_id or request_id
        if (caller, request_id) in self._by_id:
            message = f"{quote(request_id)} is live: choose another, or wait for its call to end"
            raise CallError(Code.ALREADY_EXISTS, message, "request_id")
        return request_id

    async def _submit(self, caller: Caller, calls: dict[Call, Query], hold: Hold, model: ServedModel) -> None:
        """Returns early if every call ends while they are being prepared."""
        queries = list(calls.values())
        priority, guesses = queries[0].priority, guess_tokens(queries, model.info.context_length)
        self._queue(dict(zip(calls, guesses, strict=True)), caller, priority)
        pending = validation.prepare(caller, queries, model, hold)
        try:
            if not pending.done():
                ended = asyncio.gather(*(call.ended for call in calls))
                await asyncio.wait((pending, ended), return_when=asyncio.FIRST_COMPLETED)
            if not pending.done():
                return
            requests = dict(zip(calls, pending.result(), strict=True))
        finally:
            pending.cancel()

        sizes = {call: len(r.prompt) for call, r in requests.items() if not call.ended.done()}
        self._queue(sizes, caller, priority)
        hold.count_prompt(sum({id(r.prompt): len(r.prompt) for r in requests.values()}.values()))
        for index, (call, request) in enumerate(requests.items()):
            if index:
                await asyncio.sleep(0)
            if not call.ended.done():
                call.begin(calls[call], request, model)
                self._by_request[request] = call
                self._engine.submit(request)

    def _queue(self, tokens: dict[Call, int], caller: Caller, priority: int) -> None:
        for call in self._backlog.hold(tokens, caller, priority):
            problem = "the queue is full, and a higher priority or a caller with less of it took this place"
            self._end(call, overloaded(problem))

    def _end(self, call: Call, error: CallError) -> None:
        if not call.ended.done():
            call.fail(error)

    def _release_id(self, call: Call) -> None:
        if self._by_id.get((call.caller, call.id)) is call:  # A newer call may have the id by now.
            del self._by_id[call.caller, call.id]

    def _unavailable(self) -> CallError:
        return CallError(Code.UNAVAILABLE, f"the server is {self.state.name.lower()}: try another replica")

    # Reports.

    def _receive(self, report: Report) -> None:
        if self.state is State.FAILED:
            return
        try:
            self._distribute(report)
        except Exception as error:  # Part of the report is lost, and its calls would wait for ever.
            log.exception("Cannot read the engine's report")
            self.fail(repr(error))
        if report.fatal:
            self.fail(report.fatal)

    def _distribute(self, report: Report) -> None:
        calls = self._by_request
        self.load = report.load
        self.workload.update(report.load, self._engine.info.max_running)
        for request in report.preempted:
            calls[request].preempt()
        for request, cached_tokens in report.admitted.items():
            calls[request].admit(cached_tokens)
            if not calls[request].unstarted:
                self._backlog.release(calls[request])
        for request, scores in report.prompt_scores.items():
            calls[request].add_prompt_scores(scores)
        for request, accepted in report.accepted.items():
            calls[request].add_accepted(accepted)
        for request, token in report.tokens.items():
            calls[request].add_token(token)
        for request, score in report.scores.items():
            calls[request].add_score(score)
        for request, vector in report.vectors.items():
            cast(PoolingCall, calls[request]).add_vector(request, vector)
        for request, own in report.endings.items():
            call = calls.pop(request)
            if (ending := call.end_request(request, own)) is None:
                continue
            if not call.ended.done():
                call.end(ending)
                if call.aborted_at is not None and ending.outcome is Outcome.ABORTED:
                    self.telemetry.add_abort((call.timing.total or 0) - call.aborted_at)
            self._backlog.release(call)
            self._release_id(call)
        self.pacer.release()

    # The server's life.

    async def attach(self, engine: "Engine", model: ServedModel) -> float:
        """Starts the engine, and serves once a real call has come back. Returns a token's seconds."""
        loop = asyncio.get_running_loop()

        def deliver(report: Report) -> None:
            with suppress(RuntimeError):  # A server that has failed closes its loop under a running step.
                loop.call_soon_threadsafe(self._receive, report)

        self._engine, self.model = engine, model
        self.load = Load(0, 0, model.info.kv_slots, model.info.kv_slots, 0)
        engine.start(deliver)
        async with Hold(self.ledger) as hold:
            seconds = await self._trial(model, hold)
        if self.state is State.LOADING:
            self._enter(State.SERVING, "")
        return seconds

    async def _trial(self, model: ServedModel, hold: Hold) -> float:
        if model.pooling is not None:
            began, ranks = time.monotonic(), model.info.task == "rerank"
            await self._pool(SERVER, PoolingQuery(["a"], "a") if ranks else PoolingQuery([[0]]), hold, None)
            return time.monotonic() - began
        # Two tokens take a prefill and a decode.
        trial = Query(Tokens([0]), ignore_eos=True)
        trial.max_new_tokens = min(2, model.info.context_length - 1)
        async with self._run(SERVER, [trial], False, hold, record=None) as (call,):
            async for _ in call:
                pass
        return (call.timing.total or 0) - (call.timing.first_token or 0)

    def refuse_calls(self) -> None:
        self._enter(State.DRAINING, "shutting down")

    def fail(self, reason: str) -> None:
        # Later reasons follow from the first, as when we kill a frozen rank.
        if self.state is not State.FAILED:
            self._enter(State.FAILED, reason)
        self.end_calls()

    def end_calls(self) -> None:
        """Ends every live call at once, with UNAVAILABLE."""
        for call in {*self._by_id.values(), *self._by_request.values()}:
            self._end(call, self._unavailable())

    def _enter(self, state: State, detail: str) -> None:
        self.state, self.detail = state, detail
        for watcher in self.watchers:
            watcher(state)
