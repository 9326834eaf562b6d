"""Hands records to the process that exports their spans.

The SDK takes about 250 microseconds to build and encode one call's spans. In this process, it would take them
from the scheduler thread, whichever thread it ran on.
"""

import asyncio
import logging
import subprocess
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from ..children import GONE, Child
from ..errors import StartupError
from .record import Record

log = logging.getLogger(__name__)

_QUEUED_BATCHES = 200  # some 20 s of calls; beyond it, spans are dropped


class SpanPipe:
    def __init__(self, model: str, instance: str, protocol: str, log_format: str) -> None:
        self._child = Child(f"{__package__}.spans", may_finish=True)  # the spans before a crash matter most
        self._brief = (model, instance, protocol, log_format)
        self._batches: SimpleQueue[list[Record] | None] = SimpleQueue()  # None ends them
        # Sending blocks while the child is behind, and the event loop must not.
        self._sender = threading.Thread(target=self._send_batches, name="spans", daemon=True)
        self._dropping = False

    async def open(self) -> None:
        try:
            self._child.connection.send(self._brief)
            problem = await asyncio.to_thread(self._child.connection.recv)
        except GONE:
            problem = "its process ended"
        if problem:
            raise StartupError(f"Cannot export traces: {problem}. Check the OTEL_* variables.")
        self._sender.start()

    def send(self, records: list[Record]) -> None:
        blocked = not self._sender.is_alive() or self._batches.qsize() >= _QUEUED_BATCHES
        if not blocked:
            self._batches.put(records)
        elif not self._dropping:
            log.error("Dropping spans: the process that exports them has died or cannot keep up")
        self._dropping = blocked

    async def close(self, seconds: float) -> None:
        """Gives the last spans this long to leave."""
        self._batches.put(None)
        process = self._child.process
        try:
            await asyncio.to_thread(process.wait, seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            await asyncio.to_thread(process.wait)

    def _send_batches(self) -> None:
        with suppress(*GONE), self._child.connection as connection:
            while (records := self._batches.get()) is not None:
                connection.send((time.time() - time.monotonic(), records))
