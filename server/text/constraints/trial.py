"""Compiles a new grammar in a child process, before the server does.

llguidance's limits do not cover all of its work. A long chain of rules or `$ref`s overflows its stack, and
some patterns take it minutes. A thread can neither survive the one nor be stopped in the other.
"""

import contextlib
import pickle
import resource
import signal
import subprocess
import sys
import threading

from ...errors import CallError, Code
from .matcher import Matcher, Vocabulary

CPU_SECONDS = 2
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # far less than the server's threads have, so that what passes here is safe there


class Trials:
    """Children start when they are needed, one for each thread at work, and end when their input closes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = pickle.dumps(vocabulary)
        self._idle: list[subprocess.Popen[bytes]] = []

    def survives(self, grammar: str) -> bool:
        """Whether compiling it ends within the limits, be it with an error."""
        child = self._take_child()
        if survived := _ask(child, pickle.dumps(grammar)):
            self._idle.append(child)
        return survived

    def _take_child(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                pass
            return child
        # -P, so that no file in the working folder can stand in for a module. In a session of its own, Ctrl-C
        # leaves it to the calls that are draining.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if not _ask(child, self._vocabulary):
            message = f"the process that tries grammars exited with status {child.returncode} as it started"
            raise CallError(Code.INTERNAL, message)
        return child


def _ask(child: subprocess.Popen[bytes], message: bytes) -> bool:
    assert child.stdin is not None and child.stdout is not None
    with contextlib.suppress(BrokenPipeError):
        child.stdin.write(message)
        child.stdin.flush()
        if child.stdout.read(1):
            return True
    child.communicate()
    return False


def _try_grammars() -> None:
    index = pickle.load(sys.stdin.buffer).index()
    while True:
        print(end=".", flush=True)
        grammar = pickle.load(sys.stdin.buffer)  # The end of the input raises, and so ends the process.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal kills.
        with contextlib.suppress(CallError):
            Matcher(index, grammar, field="")
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try_grammars).start()
