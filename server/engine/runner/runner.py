"""What the scheduler thread needs of a device. sampler.py and pooler.py say how a step ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from ..scheduler.step import Sequence, Step, StepResult
from .worker import Worker


@dataclass(kw_only=True)
class Launch:
    """A step on its way through the device."""

    constrained: list[Sequence] = field(default_factory=list)  # those that need a mask before `sample`
    event: torch.cuda.Event | None = None

    def done(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()


L = TypeVar("L", bound=Launch)


class Runner(ABC, Generic[L]):
    """Launching a step never waits for the device."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._device = worker.device
        self.asynchronous = self._device.type == "cuda"
        self._stream = torch.cuda.default_stream(self._device) if self.asynchronous else None

    @abstractmethod
    def forward(self, step: Step) -> L: ...

    @abstractmethod
    def sample(self, launch: L) -> None:
        """Launches the rest of the step, and sets its event."""

    @abstractmethod
    def read(self, launch: L) -> StepResult:
        """Once it is done."""

    def rehearse(self) -> None:
        """Calls the kernels that run outside the graphs, so that they can be compiled."""

    @contextmanager
    def thread_context(self) -> Iterator[None]:
        """torch keeps the current device and the autograd mode per thread."""
        with torch.inference_mode(), torch.cuda.device(self._device if self.asynchronous else -1):
            yield

    def phase(self, name: str) -> AbstractContextManager[object]:
        """An NVTX range, for profilers."""
        return torch.cuda.nvtx.range(name) if self.asynchronous else nullcontext()

    def while_computing(self, listen: Callable[[], None]) -> None:
        """A CPU's step keeps this thread busy, so it calls `listen` between layers, which may end sequences.

        Their rows and slots may be given to others, but nothing writes to them before the next step.
        """
        if not self.asynchronous:
            self._worker.between_layers = listen

    def recover(self, error: Exception) -> None:
        self._worker.recover(error)

    def _record_event(self) -> torch.cuda.Event | None:
        return None if self._stream is None else self._stream.record_event()
