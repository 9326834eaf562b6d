"""Tensor parallelism in the engine: the leader sends each step's batch, and every rank runs it."""

from typing import NoReturn

import torch

from ...checkpoints.adapters import AdapterBank
from ...kernels.interface import Kernels
from ...models.interface import Model
from ...parallel.group import Ranks
from .batch import HostBatch
from .graphs import Graphs
from .rows import Rows
from .worker import Worker


class ParallelWorker(Worker):
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        rows: Rows,
        step_tokens: int,
        kv_dtype: torch.dtype,
        adapters: AdapterBank | None,
        ranks: Ranks,
    ) -> None:
        super().__init__(model, kernels, rows, step_tokens, kv_dtype, adapters)
        self._ranks = ranks
        for program in self.programs:
            if isinstance(program, Graphs):
                program.replays = ranks.capturable

    def load(self, batch: HostBatch) -> None:
        self._ranks.send(batch.pack())
        super().load(batch)

    def recover(self, error: Exception) -> None:
        """The ranks may have stopped at different all-reduces, and nothing brings them back in step."""
        raise error

    def follow(self) -> NoReturn:
        """Step N + 2 is sent only after N has run on all ranks, so two upload buffers suffice here too."""
        with torch.inference_mode():
            while True:
                super().load(HostBatch.unpack(self._ranks.receive()))
                self.run()
