"""How the server starts a process of its own, and speaks with it.

A child is a module that is run as a program. The two exchange pickled messages over a socket, which is the
child's standard input. A child must exit when that closes, so that none outlives the server.
"""

import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

# What either end's `send` or `recv` raises once the other has gone, even in the middle of a message.
GONE = (EOFError, OSError)


class Child:
    def __init__(self, module: str, quiet: bool = False) -> None:
        self.connection, theirs = Pipe()
        output = subprocess.DEVNULL if quiet else None
        with theirs:
            # -P keeps the working directory, which may be a checkpoint's, off the import path. In a session
            # of its own, the child is out of Ctrl-C's reach.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


def connect_to_parent() -> Connection:
    """For a child to call first."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it here too, while the server drains
    return Connection(0)
