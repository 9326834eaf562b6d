"""The slow work between a query's arrival and the queue: its prompt's tokens, and its constraint."""

import asyncio

from ..engine.request import Request
from . import texts, validation
from .model import ServedModel
from .query import Query, Tokens


def prepare(query: Query, model: ServedModel) -> asyncio.Future[Request]:
    """A short, unconstrained query is done at once. Cancelling the future abandons the work."""
    prompt = None if isinstance(query.input, Tokens) else texts.tokenize(query.input, model)
    if prompt is not None and not prompt.done():
        task = asyncio.create_task(_finish(query, prompt, model))
        task.add_done_callback(lambda _: prompt.cancel())
        return task
    ids = query.input.ids if isinstance(query.input, Tokens) else prompt.result() if prompt else ()
    done: asyncio.Future[Request] = asyncio.get_running_loop().create_future()
    done.set_result(validation.build_request(query, ids, model))
    return done


async def _finish(query: Query, prompt: asyncio.Future[list[int]], model: ServedModel) -> Request:
    return validation.build_request(query, await prompt, model)
