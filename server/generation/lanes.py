"""Threads for work that grows with its input, such as parsing and tokenizing.

Inputs queue by size, so a small one never waits for a large one. The largest take turns on one thread, since
tokenizing a megabyte needs a hundred more.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_SMALL_BYTES, _MEDIUM_BYTES = 16 << 10, 256 << 10
# A parser holds the GIL, which a step must win many times. So steps get a turn between large ones.
_PAUSE_SECONDS = 0.015
# Threads start only when they are needed.
_small = ThreadPoolExecutor(4, "small-input")
_medium = ThreadPoolExecutor(2, "medium-input")
_LARGE = "large-input"
_large = ThreadPoolExecutor(1, _LARGE)


def pause() -> None:
    """For a job to call between its long parts, each of which holds the GIL."""
    if threading.current_thread().name.startswith(_LARGE):
        time.sleep(_PAUSE_SECONDS)


def run(size: int, work: Callable[[], T]) -> asyncio.Future[T]:
    lane = _small if size <= _SMALL_BYTES else _medium if size <= _MEDIUM_BYTES else _large
    box = [work]  # An executor keeps a cancelled job until its turn, but an emptied box holds no input.

    def job() -> T:
        pause()
        return box[0]()

    future = asyncio.get_running_loop().run_in_executor(lane, job)
    future.add_done_callback(lambda _: box.clear())
    return future
