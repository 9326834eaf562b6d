"""One request to a route that generates: from its key and body to its last byte, or its caller's leaving."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from .. import limits
from ..errors import CallError, forget_frames, server_fault
from ..generation.generator import Generator
from ..generation.ledger import Hold
from ..generation.query import ID_HEADER, Query
from ..security import Caller, Security
from ..telemetry.record import Record
from . import bodies, statuses
from .api import Api, Body
from .pooling import PoolingApi
from .reply import Reply

log = logging.getLogger(__name__)


class Endpoint:
    """An ASGI application. A framework's response begins only after its handler has returned, whereas calls
    live in a block that must hold the whole response."""

    def __init__(self, path: str, api: type[Body], generator: Generator, security: Security) -> None:
        self._name = f"POST {path}"
        self._api = api
        self._generator = generator
        self._security = security

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, hold = Request(scope, receive), Hold(self._generator.ledger)
        reply = Reply(send, hold)
        with self._generator.telemetry.observe(self._name, request.headers, peer_of(scope)) as record:
            record.generates = self._api.generates
            places: Mapping[str, str] = {}
            try:
                _name_request(record, reply, limits.choose_request_id(""))  # A refusal has an id too.
                caller = self._security.identify(request.headers.items())
                record.caller = caller.name
                if chosen := request.headers.get(ID_HEADER):
                    _name_request(record, reply, limits.choose_request_id(chosen))
                async with hold:
                    body = await bodies.read(request, self._api, hold)
                    places = body.places
                    hold.begin_answer()
                    answer = self._answer(caller, body, reply, hold, record)
                    await _while_connected(answer, body.ping, request, reply)
            except ClientDisconnect as gone:
                forget_frames(gone)
                record.fail("CANCELLED")
            except CallError as error:
                forget_frames(error)
                if reply.broken:
                    record.fail(error.code.name)
                    await _hang_up(request)
                else:
                    await self._refuse(error, places, reply, record)
            except Exception:
                log.exception("Cannot answer %s", self._name)
                await self._refuse(server_fault(), places, reply, record)
            record.http_status = reply.status

    async def _answer(self, caller: Caller, body: Body, reply: Reply, hold: Hold, record: Record) -> None:
        model, request_id = self._generator.loaded_model(), record.request_id
        if isinstance(body, PoolingApi):
            pooled = await self._generator.pool(caller, body.pooling_query(request_id), hold, record)
            return await reply.json(await body.response(*pooled, model.name, request_id))
        assert isinstance(body, Api)
        queries = _identified(body.queries(model), request_id)
        # Every call is accepted before a byte is sent. Leaving the block frees the slots of them all.
        generating = (
            self._generator.generate(caller, queries, body.streams, hold, record)
            if queries
            else nullcontext([])
        )
        if queries and model.may_be_adapter(queries[0].model):
            model = replace(model, name=queries[0].model)
        async with generating as calls:
            await body.answer(calls, model, request_id, reply)

    async def _refuse(
        self, error: CallError, places: Mapping[str, str], reply: Reply, record: Record
    ) -> None:
        record.fail(error.code.name, error.field)
        content = self._api.describe(error, places)
        if reply.status is None:
            reply.headers |= statuses.headers_of(error)
            await reply.json(to_json(content), statuses.status_of(error))
        else:
            await self._api.interrupt(content, reply)
            await reply.close_stream()


def peer_of(scope: Scope) -> str:
    """Empty on a Unix socket."""
    host, port = scope.get("client") or ("", 0)
    return host and (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def _name_request(record: Record, reply: Reply, request_id: str) -> None:
    record.request_id = request_id
    reply.headers = {ID_HEADER: request_id, "x-request-id": request_id}


def _identified(queries: Sequence[Query], request_id: str) -> list[Query]:
    if len(queries) == 1:
        return [replace(queries[0], request_id=request_id)]
    return [replace(query, request_id=f"{request_id}-{index}") for index, query in enumerate(queries)]


async def _while_connected(
    answer: Coroutine[Any, Any, None], ping: bytes, request: Request, reply: Reply
) -> None:
    answering = asyncio.create_task(answer)
    # uvicorn cancels nothing when a connection is lost, and only tells those who ask.
    watching = asyncio.create_task(_cancel_on_disconnect(request.receive, answering))
    pinging = asyncio.create_task(reply.keep_alive(ping))
    try:
        await answering
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()
        pinging.cancel()


async def _hang_up(request: Request) -> None:
    request.state.transport.abort()
    await _disconnect(request.receive)


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[None]) -> None:
    await _disconnect(receive)
    task.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
