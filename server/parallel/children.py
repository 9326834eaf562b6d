"""Starts the followers of a server that runs on one machine."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress


class Children:
    """Each reads its rank and `brief` from its standard input, and must exit when that closes."""

    def __init__(self, module: str, count: int, brief: object, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        for library in ("GLOO", "NCCL"):  # or they would listen, with no authentication, on the network
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
        # -P, so that no file in the working folder can stand in for a module. In a session of their own,
        # because Ctrl-C is for the leader, which drains first.
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", module], stdin=subprocess.PIPE, start_new_session=True
            )
            for _ in range(count)
        ]
        for rank, process in enumerate(self._processes, start=1):
            threading.Thread(target=self._watch, args=(rank, process, brief), daemon=True).start()

    def lose(self, reason: str) -> None:
        """The others cannot go on, and one that is frozen would never leave by itself."""
        self._on_loss(reason)
        for process in self._processes:
            process.kill()

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]", brief: object) -> None:
        assert process.stdin is not None
        with suppress(BrokenPipeError):  # it has exited already
            pickle.dump((rank, brief), process.stdin)
            process.stdin.flush()
        if code := process.wait():
            self.lose(f"rank {rank} was killed by signal {-code}" if code < 0 else f"rank {rank} has failed")
