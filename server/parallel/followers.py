"""Starts the followers of a server that runs on one machine."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ..children import GONE, Child


class Followers:
    """Each is a child that runs `module`, and is sent one message: its rank and `brief`."""

    def __init__(self, module: str, count: int, brief: object, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        for library in ("GLOO", "NCCL"):  # or they would listen, with no authentication, on the network
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
        self._children = [Child(module) for _ in range(count)]
        for rank, child in enumerate(self._children, start=1):
            threading.Thread(target=self._watch, args=(rank, child, brief), daemon=True).start()

    def lose(self, reason: str) -> None:
        """The others cannot go on, and one that is frozen would never leave by itself."""
        self._on_loss(reason)
        for child in self._children:
            child.process.kill()

    def _watch(self, rank: int, child: Child, brief: object) -> None:
        with suppress(*GONE):
            child.connection.send((rank, brief))
        if code := child.process.wait():
            self.lose(f"rank {rank} was killed by signal {-code}" if code < 0 else f"rank {rank} has failed")
