"""Compiles a new grammar in a child process, before the server does. Answers are validated there too.

llguidance's limits do not cover all of its work. A long chain of rules or `$ref`s overflows its stack, and
some patterns take it minutes. A thread can neither survive the one nor be stopped in the other.
"""

import contextlib
import pickle
import resource
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import llguidance

from ...children import GONE, Child, connect_to_parent
from ...errors import CallError, Code
from .matcher import Matcher, Vocabulary

T = TypeVar("T")

CPU_SECONDS = 2
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # far less than the server's threads have, so that what passes here is safe there
# No limit of the child's sends these, so they say nothing of the grammar.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_ATTEMPTS = 2


class Trials:
    """Children start when they are needed, one for each thread at work."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = pickle.dumps(vocabulary)
        self._idle: list[Child] = []

    def survives(self, grammar: str) -> bool:
        """Whether compiling it ends within the limits, be it with an error."""
        return self.run(_compile, grammar) is not None

    def run(self, job: Callable[..., T], *arguments: Any) -> T | None:
        """Returns `job(the vocabulary's index, *arguments)`, or None if that passed a limit."""
        for _ in range(_ATTEMPTS):
            child = self._take_child()
            result: T | None = _ask(child, pickle.dumps((job, arguments)))
            if result is not None:
                self._idle.append(child)
                return result
            if -child.process.returncode not in _FROM_OUTSIDE:
                return None
        raise _killed()

    def _take_child(self) -> Child:
        with contextlib.suppress(IndexError):
            while (child := self._idle.pop()).process.poll() is not None:
                pass
            return child
        child = Child(__name__, quiet=True)
        if not _ask(child, self._vocabulary):
            if -child.process.returncode in _FROM_OUTSIDE:
                raise _killed()
            message = (
                f"the process that tries grammars exited with status {child.process.returncode} as it started"
            )
            raise CallError(Code.INTERNAL, message)
        return child


def _killed() -> CallError:
    return CallError(Code.UNAVAILABLE, "the process that tries grammars was killed: retry the call")


def _ask(child: Child, message: bytes) -> Any:
    """Takes a pickle. Returns the child's answer, or None if it did not live to give one."""
    with contextlib.suppress(*GONE):
        child.connection.send_bytes(message)
        return child.connection.recv()
    child.connection.close()
    child.process.wait()
    return None


def _compile(index: llguidance.LLTokenizer, grammar: str) -> bool:
    with contextlib.suppress(CallError):
        Matcher(index, grammar, field="")
    return True


def _do_jobs(server: Connection) -> None:
    index = server.recv().index()
    server.send("ready")
    while True:
        job, arguments = server.recv()  # It raises once the server has gone, and so ends the process.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal kills.
        result = job(index, *arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        server.send(result)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_do_jobs, args=(connect_to_parent(),)).start()
