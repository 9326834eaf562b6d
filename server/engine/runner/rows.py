"""Each running request's row: slots, penalties and mask on the device, sampling settings on the host."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.interface import GENERATED, IN_PROMPT, IS_STOP, SAMPLING_PARAMS, Ints, RowState
from ..request import Request
from ..scheduler.step import Sequence
from .batch import Prefix
from .transfer import upload

Cells = tuple[int, NDArray[Any], NDArray[Any]]  # a row, some of its columns, and their values

# Outside these bounds float32 cannot hold both a logit and its noise. Below them, decoding is greedy.
_COLDEST, _HOTTEST = 1e-5, 1e6
_CELLS_PER_UPLOAD = 1 << 20


class Rows:
    def __init__(
        self, tables: int, rows: int, context: int, vocab_size: int, device: torch.device, spare: int = 0
    ) -> None:
        """The spare rows follow the others. They belong to no request, and are only for sampling."""

        def empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        self.state = RowState(
            tables=empty(tables, rows, context),
            last_tokens=empty(rows + spare).zero_(),
            history=empty(rows + spare, vocab_size),
            bias=empty(rows + spare, vocab_size, dtype=torch.float32),
            masks=empty(rows + spare, -(-vocab_size // 32)),
        )
        self.count = rows
        self.spare = spare
        self.device = device
        self._vocab_size = vocab_size
        self._params = np.zeros(rows, SAMPLING_PARAMS)
        self._stops_from = np.zeros(rows, np.int32)  # the first position whose logits may choose a stop id

    def reuse(self, prefixes: list[Prefix]) -> None:
        cells = (
            (p.table * self.count + p.row, p.position + np.arange(len(p.slots)), p.slots) for p in prefixes
        )
        _scatter(self.state.tables, cells)

    def admit(self, sequences: list[Sequence]) -> None:
        """Prepares sampling for sequences that start, or start again."""
        for sequence in sequences:
            self._params[sequence.row] = self._settings(sequence)
            self._stops_from[sequence.row] = sequence.prompt_length - 1 + sequence.request.min_new_tokens
        if penalized := [sequence for sequence in sequences if is_penalized(sequence.request)]:
            rows = upload(np.array([sequence.row for sequence in penalized]), self.device)
            self.state.history.index_fill_(0, rows, 0)
            self.state.bias.index_fill_(0, rows, 0)
            _scatter(self.state.history, map(_history, penalized))
            _scatter(self.state.bias, map(_bias, penalized))

    def params(self, rows: Ints, sources: Ints, positions: Ints) -> NDArray[np.void]:
        params = self._params[rows]
        params["source"] = sources
        params["position"] = positions
        params["hide_stops"] = positions < self._stops_from[rows]
        return params

    def set_masks(self, masks: dict[int, bytes]) -> None:
        words = np.frombuffer(bytearray().join(masks.values()), np.int32).reshape(len(masks), -1)
        self.state.masks.index_copy_(
            0, upload(np.array(list(masks)), self.device), upload(words, self.device)
        )

    def copy_penalties(self, sources: dict[int, int]) -> None:
        """Gives each of these rows the history and the bias of another."""
        rows, others = upload(np.array(list(sources.items())), self.device).unbind(1)
        for table in (self.state.history, self.state.bias):
            table.index_copy_(0, rows, table.index_select(0, others))

    def count_generated(self, tokens: list[tuple[int, int]]) -> None:
        """Adds (row, token) pairs to the history, as sampling does."""
        cells = upload(np.array([row * self._vocab_size + token for row, token in tokens]), self.device)
        self.state.history.view(-1).index_add_(0, cells, torch.full_like(cells, GENERATED, dtype=torch.int32))

    def set_last_tokens(self, tokens: dict[int, int]) -> None:
        rows, ids = upload(np.array(list(tokens.items())), self.device).unbind(1)
        self.state.last_tokens.index_copy_(0, rows, ids.int())

    def _settings(self, sequence: Sequence) -> tuple[float, ...]:
        request, sampling = sequence.request, sequence.request.sampling
        fields = {
            "row": sequence.row,
            "penalized": is_penalized(request),
            "masked": request.constraint is not None,
            "seed_low": sampling.seed & 0xFFFFFFFF,
            "seed_high": sampling.seed >> 32,
            "top_k": sampling.top_k if sampling.top_k < self._vocab_size else 0,
            "temperature": 0 if sampling.temperature < _COLDEST else min(sampling.temperature, _HOTTEST),
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
        }
        return tuple(fields.get(name, 0) for name in SAMPLING_PARAMS.names or ())


def is_penalized(request: Request) -> bool:
    sampling = request.sampling
    penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return bool(penalized or sampling.logit_bias or request.min_new_tokens)


def _history(sequence: Sequence) -> Cells:
    prompt = np.unique(sequence.tokens[sequence.encoded : sequence.prompt_length])
    prompt = prompt[prompt >= 0]  # without pictures
    stops = np.array(list(sequence.request.stop_ids), np.int32)
    output = np.array(sequence.tokens[sequence.prompt_length :])  # not empty after a preemption
    ids, which = np.unique(np.concatenate((prompt, stops, output)), return_inverse=True)
    marks = np.repeat((IN_PROMPT, IS_STOP, GENERATED), (len(prompt), len(stops), len(output)))
    return sequence.row, ids, np.bincount(which, marks).astype(np.int32)


def _bias(sequence: Sequence) -> Cells:
    bias = sequence.request.sampling.logit_bias
    return sequence.row, np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)


def _scatter(target: Tensor, cells: Iterable[Cells]) -> None:
    for group in _bounded_groups(cells):
        index = np.concatenate(
            [row * target.shape[-1] + columns.astype(np.int64) for row, columns, _ in group]
        )
        values = np.concatenate([values for _, _, values in group])
        target.view(-1).index_copy_(0, upload(index, target.device), upload(values, target.device))


def _bounded_groups(cells: Iterable[Cells]) -> Iterator[list[Cells]]:
    """One upload serves many rows, but a thousand rows with one huge prefix must not need it all at once."""
    group: list[Cells] = []
    size = 0
    for entry in cells:
        group.append(entry)
        size += len(entry[1])
        if size >= _CELLS_PER_UPLOAD:
            yield group
            group, size = [], 0
    if size:
        yield group
