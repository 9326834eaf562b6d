"""The slow work between a query's arrival and the queue: its prompt's tokens, and its constraint."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from ..engine.request import Request
from ..security import Caller
from ..text.constraints import grammars
from . import texts, validation
from .model import ServedModel
from .query import Query, Tokens

T = TypeVar("T")


def prepare(caller: Caller, query: Query, model: ServedModel) -> asyncio.Future[Request]:
    """A short, unconstrained query is done at once. Cancelling the future abandons the work."""
    source, field = query.input, grammars.constrained_field(query.constraint, query.chat)
    prompt = _done(source.ids) if isinstance(source, Tokens) else texts.tokenize(source, model)
    if prompt.done() and not field:
        return _done(validation.build_request(caller, query, prompt.result(), model))
    task = asyncio.create_task(_finish(caller, query, prompt, field, model))
    task.add_done_callback(lambda _: prompt.cancel())  # The task may be cancelled before it awaits it.
    return task


async def _finish(
    caller: Caller, query: Query, prompt: Awaitable[Sequence[int]], field: str, model: ServedModel
) -> Request:
    request = validation.build_request(caller, query, await prompt, model)
    if not field:
        return request
    tools = model.chat_template.tools if model.chat_template else None
    matcher = await model.require_compiler(field).compile(
        query.constraint, query.chat, query.stop_ids, field, tools
    )
    return dataclasses.replace(request, constraint=matcher)


def _done(result: T) -> asyncio.Future[T]:
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    future.set_result(result)
    return future
