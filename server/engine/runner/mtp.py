"""Drafts with a checkpoint's own multi-token prediction (MTP) layer.

At each position, that layer reads the model's hidden state there and the token that follows, and guesses the
token after that. Its keys and values lie in the same slots as the model's, so the prefix cache keeps them.
"""

from dataclasses import replace

import numpy as np
import torch

from ...kernels.interface import TOKENS
from ...models.interface import Batch
from ...models.predictor import WithPredictor
from ..scheduler.step import Chunk, Sequence
from .batch import HostBatch, lay_out_chunks, shifts_of
from .sampler import Sampled
from .transfer import upload
from .worker import Worker


class MtpDrafter:
    def __init__(self, model: WithPredictor, worker: Worker) -> None:
        rows = min(worker.rows.count, worker.rows.spare)
        self._model = model
        self._steps = 0  # that it has followed
        self._hidden = worker.hidden
        self._carried = worker.hidden.new_zeros(rows, worker.hidden.shape[1])  # from one guess to the next
        self._logits = worker.hidden.new_empty(rows, model.dimensions.vocab_size)
        self._guesses = worker.hidden.new_zeros(rows, dtype=torch.int64)
        self._store = worker.add_pass(self._run_store, len(worker.hidden))
        self._guess = worker.add_pass(self._run_guess, rows)

    def follow(self, launch: Sampled) -> None:
        """Stores the keys and values of a step that has just been sampled."""
        self._last, self._steps = launch, self._steps + 1
        inputs, spans, sampled = launch.batch.inputs.copy(), launch.batch.spans, set(launch.sampled)
        # A decode's token, -1, is followed by the one that its row now holds, whatever was guessed there.
        inputs[TOKENS] = np.where(inputs[TOKENS] < 0, -1, np.roll(inputs[TOKENS], -1))
        ends = zip(launch.sequences, spans.end_keys.tolist(), strict=True)
        inputs[TOKENS, spans.counts.cumsum() - 1] = [-1 if s in sampled else s.tokens[end] for s, end in ends]
        # Nothing reads this attention's result, so it is given as few keys as it takes.
        self._store(HostBatch(inputs, replace(spans, first_keys=spans.end_keys - spans.counts, shared=[])))

    def needs_results(self, decodes: list[Sequence]) -> bool:
        return any(_is_due(sequence, self._steps + 1) for sequence in decodes)

    def offer(self, sequence: Sequence, most: int) -> int:
        return most if sequence.known == len(sequence.tokens) + 1 and _is_due(sequence, self._steps) else 0

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """The first guess computes the last position again, where a rejected token may have been stored."""
        sequences = sorted(lengths, key=lengths.__getitem__, reverse=True)
        shifts = shifts_of(self._last.sequences, self._last.batch.spans)
        places = upload(np.array([shifts[s] + len(s.tokens) - 2 for s in sequences]), self._hidden.device)
        torch.index_select(self._hidden, 0, places, out=self._carried[: len(sequences)])
        tokens = {sequence: [sequence.tokens[-1]] for sequence in sequences}
        for depth in range(lengths[sequences[0]]):
            active = [s for s in sequences if lengths[s] > depth]
            chunks = [Chunk(s, len(s.tokens) - 2 + depth, len(s.tokens) - 1 + depth) for s in active]
            self._guess(lay_out_chunks(chunks, [tokens[s][-1:] for s in active], self._model.memory))
            for sequence, guess in zip(active, self._guesses.tolist(), strict=False):
                tokens[sequence].append(guess)
        return {sequence: own[1:] for sequence, own in tokens.items()}

    # What follows is captured in graphs.

    def _run_store(self, batch: Batch) -> None:
        """Sampling is done with the step's hidden states, so they are normed where they lie."""
        hidden = self._hidden[: len(batch.tokens)]
        self._model.predictor.store(batch, hidden.copy_(self._model.final_norm(hidden)))

    def _run_guess(self, batch: Batch) -> None:
        size = len(batch.tokens)
        self._carried[:size] = self._model.predictor.predict(batch, self._carried[:size], self._logits[:size])
        torch.argmax(self._logits[:size], 1, out=self._guesses[:size])


def _is_due(sequence: Sequence, step: int) -> bool:
    """A guess takes a good part of a step, so from a stream's third miss in a row, each doubles its wait.

    The waits are powers of two on one clock. So failing streams all try in the same step, and the steps in
    between overlap as they do without speculation.
    """
    return step % (1 << max(0, sequence.misses - 2)) == 0
