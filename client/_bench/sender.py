"""A sending process: it streams its share of the requests and notes when each message arrives.

Times are `time.perf_counter`, which all processes on a machine share.
"""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
import time
import uuid
from array import array
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import Synchronized

import grpc
import uvloop
from slotline.v1.inference_pb2 import FinishReason, GenerateResponse

from .._endpoint import Endpoint
from .._errors import CommandError, describe

_CONNECT_SECONDS = 20


@dataclass(frozen=True)
class Job:
    """Closed loop: `users` each take the next request that no process has. Else `schedule` starts them."""

    requests: list[tuple[bytes, int | None]]  # serialized, with the number of tokens due if that is fixed
    users: int = 0
    schedule: list[tuple[int, float]] = field(default_factory=list)  # (request, seconds from the start)


@dataclass(frozen=True)
class Trace:
    sent: float
    arrivals: "array[float]"  # of the messages that held tokens
    ended: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preemptions: int
    constrained: bool = False
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


@dataclass(frozen=True)
class Outcome:
    traces: list[Trace]
    cpu_seconds: float


def main(pipe: Connection, endpoint: Endpoint, timeout: float | None, taken: "Synchronized[int]") -> None:
    """For each Job on the pipe: says that it is ready, waits for the start time, and sends an Outcome."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    async def serve() -> None:
        async with endpoint.async_channel() as channel:
            sender = Sender(channel, endpoint, timeout, taken)
            while True:
                job = pipe.recv()  # no call is open, so blocking the loop harms nothing
                await sender.connect()
                gc.collect()
                gc.freeze()
                pipe.send(None)
                start = pipe.recv()
                pipe.send(await sender.run(job, start))

    try:
        uvloop.run(serve())
    except* CommandError as failures:
        pipe.send(failures.exceptions[0])
    except* (EOFError, BrokenPipeError):
        pass


def _exit_with_parent() -> None:
    """A killed parent must not leave its load running."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class Sender:
    def __init__(
        self, channel: grpc.aio.Channel, endpoint: Endpoint, timeout: float | None, taken: "Synchronized[int]"
    ) -> None:
        self._channel, self._endpoint, self._timeout, self._taken = channel, endpoint, timeout, taken
        self._generate: grpc.aio.UnaryStreamMultiCallable[bytes, GenerateResponse] = channel.unary_stream(
            "/slotline.v1.InferenceService/GenerateStream", response_deserializer=GenerateResponse.FromString
        )

    async def connect(self) -> None:
        try:
            await asyncio.wait_for(self._channel.channel_ready(), _CONNECT_SECONDS)
        except TimeoutError:
            raise CommandError(f"cannot reach {self._endpoint.target}") from None

    async def run(self, job: Job, start: float) -> Outcome:
        traces: list[Trace] = []

        async def send(index: int) -> None:
            traces.append(await self._stream(index, *job.requests[index]))

        async def user() -> None:
            while (index := self._take()) < len(job.requests):
                await send(index)

        cpu = time.process_time()
        async with asyncio.TaskGroup() as tasks:
            for _ in range(job.users):
                tasks.create_task(user())
            for index, offset in job.schedule:
                await asyncio.sleep(start + offset - time.perf_counter())
                tasks.create_task(send(index))
        return Outcome(traces, time.process_time() - cpu)

    def _take(self) -> int:
        with self._taken.get_lock():
            self._taken.value += 1
            return self._taken.value - 1

    async def _stream(self, index: int, request: bytes, due: int | None) -> Trace:
        metadata = self._endpoint.metadata(uuid.uuid4().hex)
        arrivals, received, message = array("d"), 0, GenerateResponse()
        sent = time.perf_counter()
        try:
            async for message in self._generate(request, timeout=self._timeout, metadata=metadata):
                if count := len(message.token_ids):
                    arrivals.append(time.perf_counter())
                    received += count
        except grpc.RpcError as error:
            raise CommandError(f"request {index + 1}: {describe(error, self._endpoint.target)}") from None
        ended, usage = time.perf_counter(), message.usage
        if not received == usage.generated_tokens == (due or received):
            raise CommandError(
                f"request {index + 1} asked for {due} tokens and got {received}; the server counted "
                f"{usage.generated_tokens} and gave {FinishReason.Name(message.finish_reason)}"
            )
        return Trace(
            sent,
            arrivals,
            ended,
            usage.prompt_tokens,
            usage.cached_prompt_tokens,
            received,
            usage.preemptions,
            constrained=due is None,
            draft_tokens=usage.draft_tokens,
            accepted_draft_tokens=usage.accepted_draft_tokens,
        )
