"""Samples a step with drafts: after every one of its tokens, as if the draft before that were right.

A decode's own token is sampled in its row. Each token of a draft borrows a spare row, whose penalties and
mask have seen the draft up to there.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ...kernels.interface import POSITIONS, ROWS
from ..request import Accepted, Constraint, Score
from ..scheduler.step import Sequence, StepResult
from .batch import HostBatch
from .rows import Rows, is_penalized


class Verification:
    def __init__(
        self, rows: Rows, drafts: dict[Sequence, list[int]], sequences: list[Sequence], batch: HostBatch
    ) -> None:
        counts = batch.spans.counts
        self.sampled = [s for s, count in zip(sequences, counts.tolist(), strict=True) for _ in range(count)]
        self._rows = rows
        self._drafts = drafts
        self._batch = batch
        self._firsts: dict[Sequence, int] = dict(
            zip(sequences, (counts.cumsum() - counts).tolist(), strict=True)
        )
        self._checked = {sequence: len(draft) for sequence, draft in drafts.items()}  # tokens that have masks

    def params(self) -> NDArray[np.void]:
        """Also prepares the spare rows' penalties."""
        inputs = self._batch.inputs
        params = self._rows.params(
            inputs[ROWS], np.arange(inputs.shape[1], dtype=np.int32), inputs[POSITIONS]
        )
        sources: dict[int, int] = {}
        seen: list[tuple[int, int]] = []
        for sequence, draft in self._drafts.items():
            spares = self._spares(sequence)
            params["row"][self._firsts[sequence] + 1 :][: len(draft)] = spares
            if is_penalized(sequence.request):
                sources |= dict.fromkeys(spares, int(inputs[ROWS, self._firsts[sequence]]))
                seen += [(row, token) for at, row in enumerate(spares) for token in draft[: at + 1]]
        if sources:
            self._rows.copy_penalties(sources)
            self._rows.count_generated(seen)
        return params

    def masks(self, sequence: Sequence, constraint: Constraint) -> dict[int, bytes]:
        """By spare row. A draft ends where its constraint forbids it, or fails."""
        masks: list[bytes] = []
        with suppress(Exception):  # The constraint itself will fail there, if the answer goes that way.
            for mask in _masks_along(constraint, self._drafts.get(sequence, [])):
                masks.append(mask)
        self._checked[sequence] = len(masks)
        return dict(zip(self._spares(sequence), masks, strict=False))

    def read(self, tokens: list[int], scores: dict[int, Score]) -> StepResult:
        """Both are by the place in the batch. The rows then stand as after their last kept token."""
        result, last_tokens = StepResult({}), {}
        kept: list[tuple[int, int]] = []
        for sequence, first in self._firsts.items():
            last, draft = first, self._drafts.get(sequence, [])
            for guess in draft[: self._checked.get(sequence)]:
                if tokens[last] != guess or guess in sequence.request.stop_ids:
                    break
                last += 1
            result.tokens[sequence] = tokens[last]
            if last in scores:
                result.scores[sequence] = scores[last]
            if draft:
                own = [scores[at] for at in range(first, last) if at in scores]
                result.accepted[sequence] = Accepted(len(draft), tokens[first:last], own)
            if last > first and sequence.row >= 0 and tokens[last] >= 0:
                last_tokens[sequence.row] = tokens[last]
                if is_penalized(sequence.request):
                    kept += [(sequence.row, token) for token in tokens[first + 1 : last + 1]]
        if last_tokens:
            self._rows.set_last_tokens(last_tokens)
        if kept:
            self._rows.count_generated(kept)
        return result

    def _spares(self, sequence: Sequence) -> range:
        first = self._rows.count + self._firsts[sequence] + 1
        return range(first, first + len(self._drafts.get(sequence, ())))


def _masks_along(constraint: Constraint, draft: list[int]) -> Iterator[bytes]:
    ahead = constraint.copy() if draft else constraint
    for token in draft:
        if not ahead.mask[token // 8] >> token % 8 & 1:
            return
        ahead.advance(token)
        yield ahead.mask
