"""Receives a request's bytes: within a time limit, and without holding up the event loop for long."""

import asyncio
import time
import types
from collections.abc import Coroutine, Generator
from functools import partial
from typing import Any

import grpc

from .. import lanes, limits
from ..errors import CallError, Code
from ..generation.ledger import Hold
from .statuses import Context

# grpc does not say how much of a request has come. One that takes this long counts as the largest.
_LATE_SECONDS = 5
_SLOW_SECONDS = 0.01
_paused_until = 0.0  # by time.monotonic()


async def receive(context: Context, hold: Hold) -> bytes:
    """Raises EOFError if the call has ended, or has no more requests."""
    timer: asyncio.TimerHandle

    def on_late() -> None:
        nonlocal timer
        problem = f"the request did not arrive within {limits.ARRIVAL_SECONDS} seconds"
        too_late = CallError(Code.RESOURCE_EXHAUSTED, problem)
        timer = loop.call_later(limits.ARRIVAL_SECONDS - _LATE_SECONDS, hold.drop, too_late)
        try:
            hold.count_request(limits.MESSAGE_BYTES)
        except CallError as error:
            hold.drop(error)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(min(_LATE_SECONDS, limits.ARRIVAL_SECONDS), on_late)
    # grpc never frees the message of a read that was cancelled. Left alone, the read ends with its call.
    reading = loop.create_task(_read(context))
    try:
        data = await asyncio.shield(reading)
    finally:
        timer.cancel()
    if not isinstance(data, bytes):
        raise EOFError
    return data


async def _read(context: Context) -> Any:
    try:
        return await _with_pauses(context.read())
    except grpc.aio.BaseError:  # The call was ended during a pause, before the read began.
        return None


@types.coroutine
def _with_pauses(read: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
    """Awaits a read. grpc copies a message on the loop as the read ends.

    That can take 50 ms, and many can fall due together. So after a slow one, all reads pause for as long.
    """
    global _paused_until
    awaited = None
    while True:
        resume = partial(read.send, None)
        try:
            if awaited is not None:
                yield awaited
            while (pause := _paused_until - time.monotonic()) > 0:
                yield from asyncio.sleep(pause).__await__()
        except BaseException as error:
            resume = partial(read.throw, error)
        began = time.thread_time()
        try:
            awaited = resume()
        except StopIteration as end:
            return end.value
        finally:
            if (spent := time.thread_time() - began) > _SLOW_SECONDS:
                _paused_until = time.monotonic() + spent
                lanes.loop_held_gil(spent)
