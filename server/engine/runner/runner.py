"""Runs steps on the device: the model's pass, then sampling and scoring. Launching one never waits for it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import SAMPLING_WORDS, Ints, Spans
from ..scheduler.step import Chunk, Sequence, Step, StepResult
from . import logprobs
from .batch import lay_out
from .transfer import Outbound, upload
from .worker import Worker


@dataclass
class Launch:
    """A step on its way through the device."""

    sampled: list[Sequence]  # in the order of the logits
    constrained: list[Sequence]  # those of `sampled` that need a mask
    scored: list[Chunk]
    prompt_scores: list[logprobs.PendingScores]
    tokens: Ints | None = None
    asking: list[Sequence] = field(default_factory=list)  # those of `sampled` that want logprobs
    scores: list[logprobs.PendingScores] = field(default_factory=list)
    event: torch.cuda.Event | None = None

    def done(self) -> bool:
        return self.event is None or self.event.query()


class Runner:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._model = worker.model
        self._rows = worker.rows
        self._device = worker.device
        self.asynchronous = self._device.type == "cuda"
        rows = self._rows.count
        self._logits = worker.hidden.new_empty(rows, self._model.dimensions.vocab_size)
        self._tokens = torch.empty(rows, dtype=torch.int32, device=self._device)
        self._results = Outbound(self._tokens)
        self._stream = torch.cuda.default_stream(self._device) if self.asynchronous else None
        self._sampling = worker.add_program(self._run_sampling, rows, lambda size: size * SAMPLING_WORDS)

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

    def forward(self, step: Step) -> Launch:
        with self.phase("forward"):
            if admitted := [chunk.sequence for chunk in step.admitted]:
                self._rows.admit(admitted)
            sequences, batch = lay_out(step, self._model.memory)
            self._worker.load(batch)
            sampled, constrained = self._load_params(step, sequences, batch.spans)
            self._worker.run()
            prompt_scores = self._score_prompts(step.scored, sequences, batch.spans)
            return Launch(sampled, constrained, step.scored, prompt_scores)

    def sample(self, launch: Launch) -> None:
        with self.phase("sample"):
            # One that has ended since the launch may have a broken constraint, and its token is dropped.
            live = (s for s in launch.constrained if s.row >= 0)
            if constraints := {s.row: s.request.constraint for s in live if s.request.constraint is not None}:
                self._rows.set_masks(constraints)
            if launch.sampled:
                self._sampling.run()
                launch.tokens = self._results.fetch()[: len(launch.sampled)]
            if asking := [i for i, sequence in enumerate(launch.sampled) if sequence.request.logprobs]:
                launch.asking = [launch.sampled[i] for i in asking]
                top = max(sequence.request.top_logprobs for sequence in launch.asking)
                for piece in upload(np.array(asking), self._device).split(logprobs.PIECE):
                    launch.scores.append(logprobs.score(self._logits[piece], self._tokens[piece], top))
            if self._stream is not None:
                launch.event = self._stream.record_event()

    def read(self, launch: Launch) -> StepResult:
        tokens = [] if launch.tokens is None else launch.tokens.tolist()
        result = StepResult(dict(zip(launch.sampled, tokens, strict=True)))
        scores = logprobs.read(launch.scores, [sequence.request.top_logprobs for sequence in launch.asking])
        result.scores = dict(zip(launch.asking, scores, strict=True))
        owners = [sequence for sequence, start, end in launch.scored for _ in range(start, end)]
        scores = logprobs.read(launch.prompt_scores, [sequence.request.top_logprobs for sequence in owners])
        for sequence, score in zip(owners, scores, strict=True):
            result.prompt_scores.setdefault(sequence, []).append(score)
        return result

    def rehearse_scoring(self) -> None:
        """Prompts are scored outside the graphs, so their kernels have to be found apart."""
        for bits in range(logprobs.PIECE.bit_length()):
            self._logits_at(self._tokens.new_zeros(1 << bits, dtype=torch.int64))

    def _logits_at(self, tokens: Tensor) -> Tensor:
        """For some of the last batch's tokens, by their places in it."""
        logits = self._logits.new_empty(len(tokens), self._logits.shape[1])
        return self._model.logits(self._worker.hidden[tokens], logits)

    def _load_params(
        self, step: Step, sequences: list[Sequence], spans: Spans
    ) -> tuple[list[Sequence], list[Sequence]]:
        decodes, completed = len(step.decodes), set(step.completed)
        which = np.array([True] * decodes + [chunk.sequence in completed for chunk in step.chunks])
        sampled = sequences[:decodes] + step.completed
        if not sampled:
            return [], []
        last_tokens = spans.counts.cumsum(dtype=np.int32) - 1
        params = self._rows.params(spans.rows[which], last_tokens[which], spans.end_keys[which] - 1)
        words = np.zeros((self._sampling.size_for(len(params)), SAMPLING_WORDS), np.int32)
        words[len(params) :, 0] = -1
        words[: len(params)] = params.view(np.int32).reshape(-1, SAMPLING_WORDS)
        self._sampling.load(words.ravel(), len(words))
        return sampled, [s for s in sampled if s.request.constraint is not None]

    def _score_prompts(
        self, chunks: list[Chunk], sequences: list[Sequence], spans: Spans
    ) -> list[logprobs.PendingScores]:
        if not chunks:
            return []
        # Added to a position, this gives its token's place in the batch.
        shifts = dict(zip(sequences, spans.counts.cumsum() - spans.end_keys, strict=True))
        sources = np.concatenate([np.arange(start, end) + shifts[s] for s, start, end in chunks])
        targets = np.concatenate([s.tokens[start + 1 : end + 1] for s, start, end in chunks])
        top = max(chunk.sequence.request.top_logprobs for chunk in chunks)
        pieces = []
        for source, target in upload(np.stack((sources, targets)), self._device).split(logprobs.PIECE, dim=1):
            pieces.append(logprobs.score(self._logits_at(source), target, top))
        return pieces

    def _run_sampling(self, words: Tensor, size: int) -> None:
        """It is captured in graphs: it reads nothing but its upload and buffers that never move."""
        params = words[: size * SAMPLING_WORDS].view(size, SAMPLING_WORDS)
        logits = self._model.logits(self._worker.hidden.index_select(0, params[:, 1]), self._logits[:size])
        self._tokens[:size] = self._worker.kernels.sample(logits, params, self._rows.state)
