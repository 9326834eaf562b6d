"""A standard error that never makes its writer wait, whatever the reader at its other end does."""

import io
import logging
import os
import select
import threading
import time

log = logging.getLogger(__name__)

_HELD_BYTES = 4 << 20  # about 15,000 calls' lines
_BATCH_SECONDS = 0.01  # or each line would take the GIL from the scheduler thread twice more
_DRAIN_SECONDS = 2.0  # all that a full pipe can add to an exit


class Stderr(io.TextIOBase):
    """A thread does the writing. What it has no room to hold, or cannot write, is dropped and counted."""

    encoding = "utf-8"

    def __init__(self, descriptor: int = 2) -> None:
        self.lost_lines = 0
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._queue: list[bytes] = []
        self._held = 0  # the bytes of the queue, and of the batch that is being written
        threading.Thread(target=self._write_batches, name="stderr", daemon=True).start()

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if self._held + len(data) > _HELD_BYTES:
                self.lost_lines += data.count(b"\n")
            else:
                self._queue.append(data)
                self._held += len(data)
                self._changed.notify_all()
        return len(text)

    def drain(self) -> None:
        """Waits, but not for long, until everything has been written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._held, _DRAIN_SECONDS)

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def _write_batches(self) -> None:
        reported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                batch, self._queue = b"".join(self._queue), []
            unwritten = self._write(batch)
            with self._changed:
                self._held -= len(batch)
                self.lost_lines += unwritten.count(b"\n")
                self._changed.notify_all()
            if not unwritten and (lost := self.lost_lines - reported):
                reported += lost
                log.warning("%d lines of this log were lost: standard error did not take them", lost)
            time.sleep(_BATCH_SECONDS)

    def _write(self, batch: bytes) -> bytes:
        """Returns what is left if the reader has gone or the disk is full."""
        start = 0
        while start < len(batch):
            # Whole lines, and no more than a pipe takes in one piece, since other processes write there too.
            end = batch.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or start + select.PIPE_BUF
            try:
                start += os.write(self._descriptor, batch[start:end])
            except BlockingIOError:  # The parent made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:
                break
        return batch[start:]
