"""Compiles a new grammar in a child process, before the server does.

llguidance's limits do not cover all of its work. A long chain of rules or `$ref`s overflows its stack, and
some patterns take it minutes. A thread can neither survive the one nor be stopped in the other.
"""

import contextlib
import pickle
import resource
import signal
import sys
import threading
from multiprocessing.connection import Connection

from ...children import GONE, Child, connect_to_parent
from ...errors import CallError, Code
from .matcher import Matcher, Vocabulary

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
        for _ in range(_ATTEMPTS):
            child = self._take_child()
            if _ask(child, pickle.dumps(grammar)):
                self._idle.append(child)
                return True
            if -child.process.returncode not in _FROM_OUTSIDE:
                return False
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


def _ask(child: Child, message: bytes) -> bool:
    """Takes a pickle. Returns whether the child lived to answer it."""
    with contextlib.suppress(*GONE):
        child.connection.send_bytes(message)
        child.connection.recv()
        return True
    child.connection.close()
    child.process.wait()
    return False


def _try_grammars(server: Connection) -> None:
    index = server.recv().index()
    while True:
        server.send("ready")
        grammar = server.recv()  # It raises once the server has gone, and so ends the process.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal kills.
        with contextlib.suppress(CallError):
            Matcher(index, grammar, field="")
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try_grammars, args=(connect_to_parent(),)).start()
