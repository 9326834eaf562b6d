"""Runs the steps of a model that embeds or reranks: its forward pass, then pooling."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...models.pooling import Pooled
from ..scheduler.step import Sequence, Step, StepResult
from .batch import lay_out
from .runner import Launch, Runner
from .transfer import download, upload
from .worker import Worker


@dataclass
class Vectors(Launch):
    places: dict[Sequence, int]  # of those whose prompts end in this step
    values: Tensor  # [spans, width], on the host


class Pooler(Runner[Vectors]):
    def __init__(self, worker: Worker, model: Pooled) -> None:
        super().__init__(worker)
        self._model = model

    def forward(self, step: Step) -> Vectors:
        with self.phase("forward"):
            sequences, batch = lay_out(step, self._model.memory)
            self._worker.load(batch)
            self._worker.run()
            hidden, completed = self._worker.hidden[: batch.inputs.shape[1]], set(step.completed)
            pooled = self._model.pool(hidden, upload(batch.spans.counts, self._device))
            return Vectors({s: at for at, s in enumerate(sequences) if s in completed}, download(pooled))

    def sample(self, launch: Vectors) -> None:
        launch.event = self._record_event()

    def read(self, launch: Vectors) -> StepResult:
        values, result = launch.values.numpy(), StepResult({})
        finite = np.isfinite(values).all(axis=1).tolist()
        for sequence, at in launch.places.items():
            result.tokens[sequence] = 0 if finite[at] else -1
            result.vectors[sequence] = values[at].tobytes()
        return result
