"""Hands records to the process that exports their spans.

The SDK takes about 250 microseconds to build and encode one call's spans. In this process, it would take them
from the scheduler thread, whichever thread it ran on.
"""

import asyncio
import logging
import pickle
import subprocess
import sys
import time

from ..errors import StartupError
from .record import Record

log = logging.getLogger(__name__)

_BUFFER_BYTES = 4 << 20  # some 20,000 calls; beyond it, spans are dropped


class SpanPipe:
    _pipe: asyncio.WriteTransport  # set by `open`

    def __init__(self, model: str, instance: str, protocol: str, log_format: str) -> None:
        # -P keeps the working directory, which may be a checkpoint's, off the import path.
        command = [sys.executable, "-P", "-m", f"{__package__}.spans", model, instance, protocol, log_format]
        # In a group of its own, Ctrl-C does not reach it.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        self._dropping = False

    async def open(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            answer = (await asyncio.to_thread(output.readline)).decode().strip() or "its process ended"
        self._pipe, _ = await asyncio.get_running_loop().connect_write_pipe(
            asyncio.Protocol, self._process.stdin
        )
        if answer != "ready":
            raise StartupError(f"Cannot export traces: {answer}. Check the OTEL_* variables.")

    def send(self, records: list[Record]) -> None:
        blocked = self._pipe.is_closing() or self._pipe.get_write_buffer_size() > _BUFFER_BYTES
        if not blocked:
            self._pipe.write(pickle.dumps((time.time() - time.monotonic(), records)))
        elif not self._dropping:
            log.error("Dropping spans: the process that exports them has died or cannot keep up")
        self._dropping = blocked

    async def close(self, seconds: float) -> None:
        """Gives the last spans this long to leave."""
        self._pipe.close()
        try:
            await asyncio.to_thread(self._process.wait, seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            await asyncio.to_thread(self._process.wait)
