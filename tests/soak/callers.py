"""The ways in which callers behave. This runs in the client processes."""

import asyncio
import functools
import random
import socket
import struct
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import grpc
import uvloop
from slotline.v1 import inference_pb2 as pb
from slotline.v1.inference_pb2_grpc import InferenceServiceStub

from tests import rough
from tests.soak import http_callers, requests
from tests.watched import AUTHORIZED

HANG_SECONDS = 120
_WRONG_KEY = (("authorization", "Bearer wrong"),)

_SERVED = {"EOS", "STOP", "LENGTH", "RESOURCE_EXHAUSTED"}
# Each kind's share of the calls in percent, and how it may end. Generation can win any race to stop it.
KINDS = {
    "unary": (16, _SERVED),
    "stream": (16, _SERVED),
    "abort": (8, _SERVED | {"ABORTED"}),
    "cancel": (8, _SERVED | {"CANCELLED"}),
    "deadline": (6, _SERVED | {"DEADLINE_EXCEEDED"}),
    "drop": (1.7, _SERVED | {"UNAVAILABLE"}),
    "unread": (2, _SERVED | {"CANCELLED"}),
    "bad": (7, {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}),
    "keyless": (4, {"UNAUTHENTICATED"}),
    "oversized": (3, {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}),
    "slow": (2, _SERVED | {"CANCELLED", "too late"}),
    **http_callers.KINDS,
}


def make_calls(target, http, seed, count, at_once):
    """Returns how many calls had each (kind, ending), and the sums of their usage."""

    async def main():
        async with _channel(target) as channel, _channel(target, window=1024) as narrow:
            await channel.channel_ready()
            callers = Callers(target, http, channel, narrow)
            return await callers.run(random.Random(seed), count, at_once), callers.usage

    return _loop().run_until_complete(main())


@functools.cache
def _loop():
    """One for the process, since grpc.aio may deliver a batch's last events after the batch has ended."""
    return uvloop.new_event_loop()


class Callers(http_callers.HttpCallers):
    """A method for each kind. It returns the ending, or raises the call's status."""

    def __init__(self, target, http, channel, narrow):
        super().__init__(http)
        self.usage = Counter()
        self._target = target
        self._stub = _stub(channel)
        self._narrow_stub = _stub(narrow)
        self._send_bytes = channel.unary_unary(rough.GENERATE)
        self._send_later = channel.stream_unary(
            rough.GENERATE, pb.GenerateRequest.SerializeToString, pb.GenerateResponse.FromString
        )

    async def run(self, chance, count, at_once):
        turns = asyncio.Semaphore(at_once)

        async def call(kind, chance):
            async with turns:
                return kind, await self._end(getattr(self, kind)(chance))

        async def finish(kind, rest):
            async with turns:
                return kind, await self._end(rest)

        kinds = chance.choices(list(KINDS), [share for share, _ in KINDS.values()], k=count)
        calls = await asyncio.gather(*(call(kind, random.Random(chance.random())) for kind in kinds))
        late = [(kind, rest) for kind, rest in calls if asyncio.iscoroutine(rest)]
        endings = await asyncio.gather(*(finish(*each) for each in late))
        return Counter([*endings, *((kind, ending) for kind, ending in calls if isinstance(ending, str))])

    async def _end(self, behaviour):
        try:
            return await asyncio.wait_for(behaviour, HANG_SECONDS)
        except grpc.aio.AioRpcError as error:
            return error.code().name
        except TimeoutError:
            return "never ended"
        except AssertionError as error:
            return str(error).splitlines()[0]

    async def unary(self, chance):
        request = requests.ordinary(chance)
        return self._check(request, [await self._stub.Generate(request)])

    async def stream(self, chance):
        request = requests.ordinary(chance)
        return self._check(request, [message async for message in self._stub.GenerateStream(request)])

    async def abort(self, chance):
        request = requests.long(chance)
        call = self._stub.GenerateStream(request)
        await call.initial_metadata()
        early = await _read_some(call, chance.randrange(4))
        abort = pb.AbortRequest(request_id=request.request_id)
        answers = await asyncio.gather(*(self._stub.Abort(abort) for _ in range(chance.choice([1, 1, 2]))))
        ending = self._check(request, early + await _read_some(call))
        assert sum(answer.aborted for answer in answers) == (ending == "ABORTED"), "Abort and its call differ"
        return ending

    async def cancel(self, chance):
        request = requests.long(chance)
        if chance.random() < 0.5:
            call = self._stub.Generate(request)
            await asyncio.sleep(chance.uniform(0, 0.02))
        else:
            call = self._stub.GenerateStream(request)
            await _read_some(call, chance.randint(1, 4))
        call.cancel()
        return await _status(call)

    async def deadline(self, chance):
        request = requests.long(chance)
        return self._check(request, [await self._stub.Generate(request, timeout=chance.uniform(0.001, 0.05))])

    async def drop(self, chance):
        """The connection is reset in the middle of a stream, with no word from gRPC."""
        request = requests.long(chance)
        async with _Relay(self._target) as relay, _channel(relay.address) as channel:
            call = _stub(channel).GenerateStream(request)
            early = await _read_some(call, 1)
            relay.reset()
            return self._check(request, early + await _read_some(call))

    async def unread(self, chance):
        """It stops reading. What it returns reads on, or leaves, once every other call has ended."""
        request = requests.bulky(chance)
        call = self._narrow_stub.GenerateStream(request)
        return self._read_on(chance, request, call, early=await _read_some(call, 1))

    async def _read_on(self, chance, request, call, early):
        if chance.random() < 0.5:
            return self._check(request, early + await _read_some(call))
        call.cancel()
        return await _status(call)

    async def bad(self, chance):
        await self._stub.Generate(requests.bad(chance))
        return "served"

    async def keyless(self, chance):
        data = requests.oversized(chance)[: 1 << 22]
        compression = chance.choice([None, grpc.Compression.Gzip])
        await self._send_bytes(data, metadata=chance.choice([(), _WRONG_KEY]), compression=compression)
        return "served"

    async def oversized(self, chance):
        await self._send_bytes(requests.oversized(chance), metadata=AUTHORIZED)
        return "served"

    async def slow(self, chance):
        """It sends its headers. What it returns sends the request, or leaves, once the others have ended."""
        return self._send_on(chance, self._send_later(metadata=AUTHORIZED))

    async def _send_on(self, chance, call):
        if chance.random() < 0.5:
            call.cancel()
            return await _status(call)
        request = requests.ordinary(chance)
        with suppress(asyncio.InvalidStateError, grpc.RpcError):  # The server may have given up.
            await call.write(request)
            await call.done_writing()
        # If a write crosses the server's refusal, grpc.aio replaces the status with an INTERNAL of its own.
        if await call.details() == "Internal error from Core":
            return "too late"
        return self._check(request, [await call])

    def _check(self, request, messages):
        ended = [bool(message.finish_reason) for message in messages]
        assert ended == [False] * (len(messages) - 1) + [True], "not one finish reason, in the last message"
        assert {message.request_id for message in messages} == {request.request_id}, "another call's answer"
        usage, ending = messages[-1].usage, pb.FinishReason.Name(messages[-1].finish_reason)
        count = sum(len(message.token_ids) for message in messages)
        assert count == usage.generated_tokens, "tokens were lost or repeated"
        if request.output.logprobs:
            assert count == sum(len(message.logprobs) for message in messages), "logprobs were lost"
        if request.max_new_tokens and ending == "FINISH_REASON_LENGTH":
            assert count == request.max_new_tokens, "the wrong length"
        self.usage.update(tokens=count, cached=usage.cached_prompt_tokens, preemptions=usage.preemptions)
        return ending.removeprefix("FINISH_REASON_")


def _stub(channel):
    """Its calls carry the key."""
    methods = vars(InferenceServiceStub(channel)).items()
    return SimpleNamespace(**{name: functools.partial(call, metadata=AUTHORIZED) for name, call in methods})


async def _read_some(call, limit=None):
    messages = []
    while len(messages) != limit and (message := await call.read()) is not grpc.aio.EOF:
        messages.append(message)
    return messages


async def _status(call):
    """A call that ended well just before its cancel can only have reached its length."""
    code = await call.code()
    return "LENGTH" if code is grpc.StatusCode.OK else code.name


def _channel(target, window=None):
    """It has a connection of its own."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if window:
        options += [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window)]
    return grpc.aio.insecure_channel(target, options)


class _Relay:
    """Passes connections on to the target, until `reset`."""

    def __init__(self, target):
        self._target = target
        self._writers = []

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.reset()

    def reset(self):
        self._listener.close()
        for writer in self._writers:
            if not writer.is_closing():
                no_linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
                writer.transport.abort()

    async def _connect(self, near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection(*self._target.split(":"))
        self._writers += [near_writer, far_writer]
        await asyncio.gather(self._copy(near_reader, far_writer), self._copy(far_reader, near_writer))

    async def _copy(self, reader, writer):
        with suppress(ConnectionError):
            while (data := await reader.read(1 << 16)) and not writer.is_closing():
                writer.write(data)
