"""Receives a request's bytes, within a time limit."""

import asyncio

from .. import limits
from ..errors import CallError, Code
from ..generation.ledger import Hold
from .relay.calls import Context

# grpc does not say how much of a request has come. One that takes this long counts as the largest.
_LATE_SECONDS = 5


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
    try:
        data = await context.read()
    finally:
        timer.cancel()
    if data is None:
        raise EOFError
    return data
