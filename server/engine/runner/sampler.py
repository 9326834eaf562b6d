"""Runs a language model's steps: its forward pass, then sampling and scoring."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.interface import SAMPLING_WORDS, Ints, Spans
from ...models.interface import LanguageModel
from ..scheduler.step import Chunk, Sequence, Step, StepResult
from . import logprobs
from .batch import HostBatch, lay_out, shifts_of
from .runner import Launch, Runner
from .transfer import Outbound, upload
from .verification import Verification
from .worker import Worker


@dataclass
class Sampled(Launch):
    sequences: list[Sequence]  # of the batch's spans
    batch: HostBatch
    sampled: list[Sequence]  # in the order of the logits
    verification: Verification | None  # if it has drafts
    scored: list[Chunk]
    prompt_scores: list[logprobs.PendingScores]
    tokens: Ints | None = None
    asking: list[int] = field(default_factory=list)  # the places in `sampled` that want logprobs
    scores: list[logprobs.PendingScores] = field(default_factory=list)


class Sampler(Runner[Sampled]):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        assert isinstance(worker.model, LanguageModel)
        self._model = worker.model
        self._rows = worker.rows
        self.after_sampling: Callable[[Sampled], None] = lambda launch: None
        rows = max(self._rows.count, self._rows.spare)
        self._logits = worker.hidden.new_empty(rows, self._model.dimensions.vocab_size)
        self._tokens = torch.empty(rows, dtype=torch.int32, device=self._device)
        self._results = Outbound(self._tokens)
        self._sampling = worker.add_program(self._run_sampling, rows, lambda size: size * SAMPLING_WORDS)

    def forward(self, step: Step) -> Sampled:
        with self.phase("forward"):
            if admitted := [chunk.sequence for chunk in step.admitted]:
                self._rows.admit(admitted)
            sequences, batch = lay_out(step, self._model.memory)
            self._worker.load(batch)
            self._worker.run()
            verification = Verification(self._rows, step.drafts, sequences, batch) if step.drafts else None
            sampled = (
                verification.sampled if verification else sequences[: len(step.decodes)] + step.completed
            )
            if sampled:
                self._load_params(verification.params() if verification else self._params(step, batch.spans))
            constrained = list(dict.fromkeys(s for s in sampled if s.request.constraint is not None))
            prompt_scores = self._score_prompts(step.scored, sequences, batch.spans)
            return Sampled(
                sequences, batch, sampled, verification, step.scored, prompt_scores, constrained=constrained
            )

    def sample(self, launch: Sampled) -> None:
        with self.phase("sample"):
            if masks := self._masks(launch):
                self._rows.set_masks(masks)
            if launch.sampled:
                self._sampling.run()
                launch.tokens = self._results.fetch()[: len(launch.sampled)]
            launch.asking = [i for i, sequence in enumerate(launch.sampled) if sequence.request.logprobs]
            for start in range(0, len(launch.asking), logprobs.PIECE):
                places = launch.asking[start : start + logprobs.PIECE]
                piece, requests = (
                    upload(np.array(places), self._device),
                    [launch.sampled[i].request for i in places],
                )
                launch.scores.append(logprobs.score(self._logits[piece], self._tokens[piece], requests))
            launch.event = self._record_event()
            self.after_sampling(launch)

    def read(self, launch: Sampled) -> StepResult:
        tokens, asking = [] if launch.tokens is None else launch.tokens.tolist(), launch.asking
        scores = logprobs.read(launch.scores)
        if launch.verification:
            return launch.verification.read(tokens, dict(zip(asking, scores, strict=True)))
        result = StepResult(dict(zip(launch.sampled, tokens, strict=True)))
        result.scores = {launch.sampled[i]: score for i, score in zip(asking, scores, strict=True)}
        owners = [sequence for sequence, start, end in launch.scored for _ in range(start, end)]
        for sequence, score in zip(owners, logprobs.read(launch.prompt_scores), strict=True):
            result.prompt_scores.setdefault(sequence, []).append(score)
        return result

    def rehearse(self) -> None:
        for bits in range(logprobs.PIECE.bit_length()):
            self._logits_at(self._tokens.new_zeros(1 << bits, dtype=torch.int64))

    def _logits_at(self, tokens: Tensor) -> Tensor:
        """For some of the last batch's tokens, by their places in it."""
        logits = self._logits.new_empty(len(tokens), self._logits.shape[1])
        return self._model.logits(self._worker.hidden[tokens], logits)

    def _params(self, step: Step, spans: Spans) -> NDArray[np.void]:
        completed = set(step.completed)
        which = np.array([True] * len(step.decodes) + [chunk.sequence in completed for chunk in step.chunks])
        last_tokens = spans.counts.cumsum(dtype=np.int32) - 1
        return self._rows.params(spans.rows[which], last_tokens[which], spans.end_keys[which] - 1)

    def _load_params(self, params: NDArray[np.void]) -> None:
        words = np.zeros((self._sampling.size_for(len(params)), SAMPLING_WORDS), np.int32)
        words[len(params) :, 0] = -1
        words[: len(params)] = params.view(np.int32).reshape(-1, SAMPLING_WORDS)
        self._sampling.load(words.ravel(), len(words))

    def _masks(self, launch: Sampled) -> dict[int, bytes]:
        masks = {}
        for sequence in launch.constrained:
            # One that has ended since the launch may have a broken constraint, and its token is dropped.
            if sequence.row >= 0 and (constraint := sequence.request.constraint) is not None:
                masks[sequence.row] = constraint.mask
                if launch.verification:
                    masks |= launch.verification.masks(sequence, constraint)
        return masks

    def _score_prompts(
        self, chunks: list[Chunk], sequences: list[Sequence], spans: Spans
    ) -> list[logprobs.PendingScores]:
        if not chunks:
            return []
        shifts = shifts_of(sequences, spans)
        sources = np.concatenate([np.arange(start, end) + shifts[s] for s, start, end in chunks])
        targets = np.concatenate([s.request.prompt[start + 1 : end + 1] for s, start, end in chunks])
        requests = [s.request for s, start, end in chunks for _ in range(start, end)]
        pieces = upload(np.stack((sources, targets)), self._device).split(logprobs.PIECE, dim=1)
        return [
            logprobs.score(self._logits_at(source), target, requests[nth * logprobs.PIECE :][: len(source)])
            for nth, (source, target) in enumerate(pieces)
        ]

    def _run_sampling(self, words: Tensor, size: int) -> None:
        """It is captured in graphs: it reads nothing but its upload and buffers that never move."""
        params = words[: size * SAMPLING_WORDS].view(size, SAMPLING_WORDS)
        logits = self._model.logits(self._worker.hidden.index_select(0, params[:, 1]), self._logits[:size])
        self._tokens[:size] = self._worker.kernels.sample(logits, params, self._rows.state)
