"""How the server starts a process of its own, and speaks with it.

A child is a module that is run as a program. The two exchange pickled messages over a socket, which is the
child's standard input. A child must exit when that closes, so that none outlives the server. One that is
frozen or stuck cannot, so on Linux the kernel kills it as the server ends, however that ends.
"""

import fcntl
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

# What either end's `send` or `recv` raises once the other has gone, even in the middle of a message.
GONE = (EOFError, OSError)


class Child:
    def __init__(self, module: str, quiet: bool = False, may_finish: bool = False) -> None:
        """It lives no longer than this object, unless it `may_finish` its work."""
        self.connection, theirs = Pipe()
        tripwire, self._held_end = Pipe(duplex=False)
        output = subprocess.DEVNULL if quiet else None
        with theirs, tripwire:
            # -P keeps the working directory, which may be a checkpoint's, off the import path. In a session
            # of its own, the child is out of Ctrl-C's reach.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,
                pass_fds=[tripwire.fileno()],
            )
            if sys.platform == "linux" and not may_finish:
                _kill_on_close(tripwire.fileno(), self.process.pid)


def _kill_on_close(pipe: int, pid: int) -> None:
    """Once the other end closes. PR_SET_PDEATHSIG would fire when the thread that started the child ends."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def connect_to_parent() -> Connection:
    """For a child to call first."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # systemd sends them here too, while the server drains
        signal.signal(number, signal.SIG_IGN)
    return Connection(0)
