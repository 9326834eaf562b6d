"""Counts the memory that is held for callers, from a request's first byte until its answer's last has left.

Sizes are estimates of what the objects take, so one that parsing inflates counts for more than its bytes.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

from .. import limits
from ..errors import CallError, Code, forget_frames, overloaded

TOKEN_BYTES = 40  # an int, and its place in a list
_LOGPROB_BYTES = 128
# Calls that hold less are bounded by their number, so large ones can never shut them out.
_SMALL_REQUEST_BYTES = 256 << 10
_SMALL_ANSWER_BYTES = 64 << 10
_TICK_SECONDS = 1.0


class Ledger:
    def __init__(self) -> None:
        self.request_bytes = 0
        self.answer_bytes = 0
        self._answering: set[Hold] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._ticking = False

    async def idle(self) -> None:
        """Returns when every request that has arrived whole has been answered to its last byte."""
        await self._idle.wait()

    def add(self, hold: "Hold") -> None:
        self._answering.add(hold)
        self._idle.clear()
        self._keep_ticking()

    def remove(self, hold: "Hold") -> None:
        self._answering.discard(hold)
        if not self._answering:
            self._idle.set()

    @contextmanager
    def stranded(self, size: int) -> Iterator[None]:
        """Counts a message that a transport cannot take back from a reader that was dropped."""
        self.answer_bytes += size
        try:
            yield
        finally:
            self.answer_bytes -= size

    def make_room(self) -> None:
        """Drops answers until the rest fit: first those whose readers have stopped, and the largest first."""
        if self.answer_bytes <= limits.UNSENT_BYTES:
            return
        now = time.monotonic()
        ranked = [(hold.waited(now) > _TICK_SECONDS, hold) for hold in self._answering]
        for stalled, hold in sorted(ranked, key=lambda pair: (pair[0], pair[1].answer_bytes), reverse=True):
            if self.answer_bytes <= limits.UNSENT_BYTES:
                break
            if stalled or hold.answer_bytes > _SMALL_ANSWER_BYTES:
                hold.drop(overloaded(f"unsent answers have passed the limit of {limits.UNSENT_BYTES} bytes"))

    def _keep_ticking(self) -> None:
        if self._answering and not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._ticking, now = False, time.monotonic()
        for hold in self._answering:
            if hold.waited(now) > limits.UNREAD_SECONDS:
                problem = f"the reader took nothing for {limits.UNREAD_SECONDS} seconds: read faster"
                hold.drop(CallError(Code.RESOURCE_EXHAUSTED, problem))
        self.make_room()
        self._keep_ticking()


class Hold:
    """One transport call's part of the ledger, and a block around that call. A drop raises from the block."""

    def __init__(self, ledger: Ledger) -> None:
        self.dropped = False
        self.answer_bytes = 0
        self.sending = 0  # bytes that the transport has been given, and has yet to pass on
        self._ledger = ledger
        self._request_bytes = 0
        self._logprobs = 0
        self._sending_since = 0.0
        self._interruption = asyncio.timeout(None)
        self._error: CallError | None = None
        self._counting = True

    async def __aenter__(self) -> "Hold":
        await self._interruption.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._release()
        self._ledger.remove(self)
        if isinstance(error, CallError | asyncio.CancelledError):
            forget_frames(error)
        try:
            await self._interruption.__aexit__(kind, error, traceback)
        except TimeoutError:
            assert self._error is not None
            raise self._error from None
        finally:
            self._error = None

    def count_request(self, size: int) -> None:
        """Sets what its request takes now. Raises if there is no room for that."""
        if not self._counting:
            return
        growth = size - self._request_bytes
        others = self._ledger.request_bytes - self._request_bytes
        if growth > 0 and size > _SMALL_REQUEST_BYTES and others and others + size > limits.REQUESTS_BYTES:
            raise overloaded(f"the requests being served fill the limit of {limits.REQUESTS_BYTES} bytes")
        self._request_bytes = size
        self._ledger.request_bytes += growth

    def count_prompt(self, tokens: int) -> None:
        self.count_more(tokens * TOKEN_BYTES)

    def count_more(self, size: int) -> None:
        self.count_request(self._request_bytes + size)

    def begin_answer(self) -> None:
        """Its request has arrived. From here on, a server that is stopping waits for it."""
        self._ledger.add(self)

    def count_answer(self, growth: int) -> None:
        if self._counting:
            self.answer_bytes += growth
            self._ledger.answer_bytes += growth
            if growth > 0 and self.answer_bytes > _SMALL_ANSWER_BYTES:
                self._ledger.make_room()

    def count_logprobs(self, growth: int) -> None:
        self._logprobs += growth
        if self._logprobs > limits.LOGPROBS:
            problem = f"the answer holds over {limits.LOGPROBS} unsent logprobs: ask for fewer, or stream it"
            self.drop(CallError(Code.INVALID_ARGUMENT, problem))
        self.count_answer(growth * _LOGPROB_BYTES)

    def begin_send(self, size: int) -> None:
        self.sending, self._sending_since = size, time.monotonic()
        self.count_answer(size)

    def end_send(self) -> None:
        self.count_answer(-self.sending)
        self.sending = 0

    def waited(self, now: float) -> float:
        """For how long its reader has left a message untaken."""
        return now - self._sending_since if self.sending else 0

    def drop(self, error: CallError) -> None:
        if self._counting:
            self._release()
            self.dropped, self._error = True, error
            self._interruption.reschedule(0)

    def _release(self) -> None:
        self._ledger.request_bytes -= self._request_bytes
        self._ledger.answer_bytes -= self.answer_bytes
        self._request_bytes = self.answer_bytes = 0
        self._counting = False
