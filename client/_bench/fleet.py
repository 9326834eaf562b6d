"""The sending processes, as their parent sees them."""

import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from slotline.v1.inference_pb2 import GenerateRequest

from .._endpoint import Endpoint
from .._errors import CommandError
from . import sender
from .sender import Job, Outcome


class Fleet:
    """Runs one workload at a time over several processes, each with its own connection."""

    def __init__(self, size: int, endpoint: Endpoint, timeout: float | None) -> None:
        os.environ["PYTHONSAFEPATH"] = "1"  # or a file in the working folder could stand in for a module
        context = multiprocessing.get_context("spawn")  # grpc does not survive a fork
        self._taken = context.Value("q", 0)  # how many requests the closed loop has handed out
        self._pipes: list[Connection] = []
        self._processes = []
        self._pending: list[Connection] = []
        self._replies: list[Any] = []
        for _ in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=sender.main, args=(theirs, endpoint, timeout, self._taken))
            process.daemon = True
            process.start()
            theirs.close()  # so that the process's death reads as the end of the pipe
            self._pipes.append(ours)
            self._processes.append(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()

    def start(self, requests: list[GenerateRequest], concurrency: int, offsets: list[float] | None) -> None:
        """Keeps `concurrency` requests in flight or, given `offsets`, starts each that many seconds in."""
        wire = [
            (r.SerializeToString(), r.max_new_tokens if r.stopping.ignore_eos else None) for r in requests
        ]
        size = len(self._pipes)
        if offsets is None:
            users = range(min(concurrency, len(wire)))
            jobs = [Job(wire, users=len(users[rank::size])) for rank in range(min(size, len(users)))]
        else:
            jobs = [Job(wire, schedule=list(enumerate(offsets))[rank::size]) for rank in range(size)]
        self._taken.value = 0
        self._send(jobs)
        self.finished(None)  # the barrier: every process is connected and holds its requests
        self._send([time.perf_counter()] * len(jobs))

    def finished(self, timeout: float | None) -> bool:
        """Waits for every process to reply. Raises as soon as one has failed."""
        with _reporting_death():
            while self._pending and (ready := wait(self._pending, timeout)):
                for pipe in [pipe for pipe in self._pending if pipe in ready]:
                    if isinstance(reply := pipe.recv(), CommandError):
                        raise reply
                    self._replies.append(reply)
                    self._pending.remove(pipe)
        return not self._pending

    def outcomes(self) -> list[Outcome]:
        self.finished(None)
        return self._replies

    def _send(self, messages: list[Any]) -> None:
        self._pending, self._replies = self._pipes[: len(messages)], []
        with _reporting_death():
            for pipe, message in zip(self._pending, messages, strict=True):
                pipe.send(message)


@contextmanager
def _reporting_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise CommandError("a sending process died") from None
