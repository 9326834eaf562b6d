"""Threads for work that grows with its input, such as parsing and tokenizing.

Inputs queue by size, so a small one never waits for a large one. The largest take turns on one thread, since
tokenizing a megabyte needs a hundred more.
"""

import asyncio
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_SMALL_BYTES, MEDIUM_BYTES = 16 << 10, 256 << 10
_LEAST_REST_SECONDS = 0.015  # A shorter one might not let a step through.
_thread = threading.local()


class _Lane:
    def __init__(self, name: str, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, name, setattr, (_thread, "lane", self))
        self.lock = threading.Lock()
        self.rested_at = 0.0  # by time.monotonic()

    def owe_rest(self, seconds: float) -> None:
        """For the `seconds` that have just passed."""
        self.rested_at = max(self.rested_at, time.monotonic() - seconds) + 2 * seconds


_small, _medium, _large = _Lane("small-input", 4), _Lane("medium-input", 2), _Lane("large-input", 1)


def run(size: int, work: Callable[[], T]) -> asyncio.Future[T]:
    lane = _small if size <= _SMALL_BYTES else _medium if size <= MEDIUM_BYTES else _large
    box = [work]  # An executor keeps a cancelled job until its turn, but an emptied box holds no input.

    def job() -> T:
        try:
            result = box[0]()
        except Exception as error:  # Its frames would hold what it has made while the next jobs run.
            traceback.clear_frames(error.__traceback__)
            raise
        if lane is _large:  # The job's end and the loop's use of its result would hold the GIL back to back.
            time.sleep(_LEAST_REST_SECONDS)
        return result

    future = asyncio.get_running_loop().run_in_executor(lane.threads, job)
    future.add_done_callback(lambda _: box.clear())
    return future


@contextmanager
def holding_gil() -> Iterator[None]:
    """Marks a part of a job that keeps the GIL, such as a call to a parser.

    A step must win the GIL many times, so it hardly moves while such parts follow each other. A lane
    therefore runs one at a time, and rests for as long as they have taken. Small inputs are exempt.
    """
    lane = getattr(_thread, "lane", _small)
    if lane is _small:
        yield
        return
    with lane.lock:
        while (rest := lane.rested_at - time.monotonic()) > _LEAST_REST_SECONDS:
            time.sleep(rest)
        began = time.thread_time()
        try:
            yield
        finally:
            lane.owe_rest(time.thread_time() - began)
