"""Runs a function of one int32 upload: directly on a CPU, and as one CUDA graph per padded size on a GPU."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...kernels.interface import Ints
from ..scheduler.step_sizes import padded_sizes
from .transfer import Inbound

# Takes the upload and the padded size. It writes its results to buffers that outlive it, so that all
# graphs can share one pool for their temporaries.
Function = Callable[[Tensor, int], None]


class Direct:
    def __init__(self, function: Function) -> None:
        self._function = function

    def size_for(self, count: int) -> int:
        return count

    def load(self, words: Ints, size: int) -> None:
        self._words, self._size = torch.from_numpy(words), size

    def run(self, replay: bool = True) -> None:
        self._function(self._words, self._size)


class Graphs:
    def __init__(
        self, function: Function, largest: int, words: Callable[[int], int], device: torch.device
    ) -> None:
        """`words` gives the longest upload for a size."""
        self._function = function
        self.sizes = padded_sizes(largest)
        self._upload = Inbound(max(map(words, self.sizes)), device)
        self.replays = True  # if not, the function is called at the padded size, for which it has kernels
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def size_for(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)]

    def load(self, words: Ints, size: int) -> None:
        self._upload.send(words)
        self._size = size

    def run(self, replay: bool = True) -> None:
        if self.replays and replay:
            self._graphs[self._size].replay()
        else:
            self._function(self._upload.words, self._size)

    def capture(self, sizes: list[int], pool: "torch.cuda._POOL_HANDLE") -> None:
        """Largest first, so that the others fit in the memory that it leaves. Nothing runs on the device."""
        for size in sorted(sizes, reverse=True):
            with _capturing(pool) as self._graphs[size]:
                self._function(self._upload.words, size)

    def forget(self) -> None:
        self._graphs.clear()


Program = Direct | Graphs


@contextmanager
def _capturing(pool: "torch.cuda._POOL_HANDLE") -> Iterator[torch.cuda.CUDAGraph]:
    # torch.cuda.graph would synchronize and empty the allocator's cache for each of some hundred graphs.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="relaxed")  # relaxed: kernels are loaded on first use
    try:
        yield graph
    finally:
        graph.capture_end()
