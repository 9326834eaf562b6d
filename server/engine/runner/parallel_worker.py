"""Tensor parallelism in the engine: the leader sends each step's batch, and every rank runs it."""

from typing import NoReturn

import numpy as np
import torch

from ...kernels.interface import Ints, Kernels, Spans
from ...models.interface import Model
from ...parallel.group import Ranks
from .graphs import Graphs
from .rows import Prefix, Rows
from .worker import Passes


class SharedPasses(Passes):
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        rows: Rows,
        step_tokens: int,
        kv_dtype: torch.dtype,
        ranks: Ranks,
    ) -> None:
        super().__init__(model, kernels, rows, step_tokens, kv_dtype)
        self._ranks = ranks
        if isinstance(self._decoder, Graphs):
            self._decoder.replays = ranks.capturable

    def load(self, prefixes: list[Prefix], inputs: Ints, spans: Spans) -> None:
        self._ranks.send(_pack(prefixes, inputs, spans))
        super().load(prefixes, inputs, spans)

    def recover(self, error: Exception) -> None:
        """The ranks may have stopped at different sums, and nothing brings them back in step."""
        raise error

    def follow(self) -> NoReturn:
        """Step N + 2 is sent only after N has run on all ranks, so two upload buffers suffice here too."""
        with torch.inference_mode():
            while True:
                super().load(*_unpack(self._ranks.receive()))
                self.run()


def _pack(prefixes: list[Prefix], inputs: Ints, spans: Spans) -> Ints:
    """The number of arrays, their lengths, then the arrays."""
    arrays = [
        inputs.ravel(),
        np.concatenate((spans.rows, spans.counts, spans.first_keys, spans.end_keys)),
        np.array(spans.shared, np.int32).ravel(),
        np.array([row for row, _ in prefixes], np.int32),
        *(slots for _, slots in prefixes),
    ]
    return np.concatenate(([len(arrays), *map(len, arrays)], *arrays), dtype=np.int32)


def _unpack(words: Ints) -> tuple[list[Prefix], Ints, Spans]:
    lengths, rest = np.split(words[1:], words[:1])
    inputs, columns, shared, prefix_rows, *slots = np.split(rest, lengths.cumsum()[:-1])
    rows, counts, first_keys, end_keys = columns.reshape(4, -1)
    groups = [(first, count, keys) for first, count, keys in shared.reshape(-1, 3).tolist()]
    spans = Spans(rows, counts, first_keys, end_keys, groups)
    return list(zip(prefix_rows.tolist(), slots, strict=True)), inputs.reshape(4, -1), spans
