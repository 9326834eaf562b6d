"""Runs steps on the device. Launching one never waits for it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import DRAW_WORDS, Ints, Kernels, Spans
from ..models.interface import Batch, EncoderDecoder, Model
from . import scoring
from .graphs import Direct, Function, Graphs
from .layout import Layout, lay_out_decoder, lay_out_encoder
from .request import Constraint
from .rows import Rows
from .step import Chunk, Sequence, Step, StepResult
from .transfer import Outbound, upload


@dataclass
class Launch:
    """A step on its way through the device."""

    sampled: list[Sequence]  # in the order of the logits
    constrained: dict[int, Constraint]  # by row
    scored: list[Chunk]
    prompt_scores: list[scoring.PendingScores]
    tokens: Ints | None = None
    asking: list[Sequence] = field(default_factory=list)  # those of `sampled` that want logprobs
    scores: list[scoring.PendingScores] = field(default_factory=list)
    event: torch.cuda.Event | None = None

    def done(self) -> bool:
        return self.event is None or self.event.query()


class Runner:
    def __init__(
        self, model: Model, kernels: Kernels, device: torch.device, rows: int, step_tokens: int, context: int
    ) -> None:
        self._model = model
        self._kernels = kernels
        self._device = device
        self._heads = model.dimensions.heads
        self.asynchronous = device.type == "cuda"
        self._rows = Rows(rows, context, model.dimensions.vocab_size, device)
        self._hidden = torch.zeros(
            step_tokens, model.dimensions.hidden_size, dtype=model.dtype, device=device
        )
        self._logits = self._hidden.new_empty(rows, model.dimensions.vocab_size)
        self._tokens = torch.empty(rows, dtype=torch.int32, device=device)
        self._results = Outbound(self._tokens)
        self._stream = torch.cuda.default_stream(device) if self.asynchronous else None
        self.allocate_cache(1)

        def program(function: Function, largest: int, words: Callable[[int], int]) -> Graphs | Direct:
            return Graphs(function, largest, words, device) if self.asynchronous else Direct(function)

        self._forward = program(self._run_forward, step_tokens, self._batch_words)
        self._sampling = program(self._run_sampling, rows, lambda size: size * DRAW_WORDS)
        self._encoding = None
        if isinstance(model, EncoderDecoder):
            self._encoding = program(partial(self._run_encoder, model), step_tokens, self._batch_words)

    @property
    def graphs(self) -> list[Graphs]:
        return [p for p in (self._forward, self._encoding, self._sampling) if isinstance(p, Graphs)]

    def allocate_cache(self, slots: int) -> None:
        """Graphs hold the cache's address, so they are captured after this."""
        self.cache = self._hidden.new_empty(self._model.dimensions.layers, 2, slots, *self._heads[1:])

    @contextmanager
    def thread_context(self) -> Iterator[None]:
        """torch keeps the current device and the autograd mode per thread."""
        with torch.inference_mode(), torch.cuda.device(self._device if self.asynchronous else -1):
            yield

    def phase(self, name: str) -> AbstractContextManager[object]:
        """An NVTX range, for profilers."""
        return torch.cuda.nvtx.range(name) if self.asynchronous else nullcontext()

    def synchronize(self) -> None:
        if self.asynchronous:
            torch.cuda.synchronize(self._device)

    def recover(self, error: Exception) -> None:
        """Makes ready for the steps after one that failed. Raises if there can be none."""
        self.synchronize()

    def forward(self, step: Step) -> Launch:
        with self.phase("forward"):
            if step.admitted:
                self._rows.admit(step.admitted)
                if self._encoding is not None:
                    layout = lay_out_encoder([chunk.sequence for chunk in step.admitted])
                    self._load(self._encoding, layout, [layout.spans])
                    self._encoding.run()
            layout = lay_out_decoder(step.decodes, step.chunks)
            cross = [] if self._encoding is None else [layout.cross_spans()]
            self._load(self._forward, layout, [layout.spans, *cross])
            sampled, constrained = self._load_draws(step, layout)
            self._forward.run()
            return Launch(sampled, constrained, step.scored, self._score_prompts(step.scored, layout))

    def sample(self, launch: Launch) -> None:
        with self.phase("sample"):
            if launch.constrained:
                self._rows.set_masks(launch.constrained)
            if launch.sampled:
                self._sampling.run()
                launch.tokens = self._results.fetch()[: len(launch.sampled)]
            if asking := [i for i, sequence in enumerate(launch.sampled) if sequence.request.logprobs]:
                launch.asking = [launch.sampled[i] for i in asking]
                top = max(sequence.request.top_logprobs for sequence in launch.asking)
                for piece in upload(np.array(asking), self._device).split(scoring.PIECE):
                    launch.scores.append(scoring.score(self._logits[piece], self._tokens[piece], top))
            if self._stream is not None:
                launch.event = self._stream.record_event()

    def read(self, launch: Launch) -> StepResult:
        tokens = [] if launch.tokens is None else launch.tokens.tolist()
        result = StepResult(dict(zip(launch.sampled, tokens, strict=True)))
        scores = scoring.read(launch.scores, [sequence.request.top_logprobs for sequence in launch.asking])
        result.scores = dict(zip(launch.asking, scores, strict=True))
        owners = [sequence for sequence, start, end in launch.scored for _ in range(start, end)]
        scores = scoring.read(launch.prompt_scores, [sequence.request.top_logprobs for sequence in owners])
        for sequence, score in zip(owners, scores, strict=True):
            result.prompt_scores.setdefault(sequence, []).append(score)
        return result

    def logits_at(self, tokens: Tensor) -> Tensor:
        """For some of the last batch's tokens, by their places in it."""
        logits = self._logits.new_empty(len(tokens), self._logits.shape[1])
        return self._model.logits(self._hidden[tokens], logits)

    def _load(self, program: Graphs | Direct, layout: Layout, attention: list[Spans]) -> None:
        """The upload is the padded inputs, then each attention's spans, at offsets that the size decides."""
        count = layout.inputs.shape[1]
        size = program.size_for(count)
        inputs = np.zeros((4, size), np.int32)
        inputs[2, count:] = -1
        inputs[:, :count] = layout.inputs
        packs = [self._kernels.pack_spans(spans, self._heads, size) for spans in attention]
        limit = self._kernels.packed_spans_limit(self._heads, size)
        packs[:-1] = [np.pad(pack, (0, limit - len(pack))) for pack in packs[:-1]]
        program.load(np.concatenate((inputs.ravel(), *packs)), size)

    def _batch_words(self, size: int) -> int:
        return 4 * size + 2 * self._kernels.packed_spans_limit(self._heads, size)

    def _unpack(self, words: Tensor, size: int, causal: list[bool]) -> Batch:
        inputs = words[: 4 * size].view(4, size)
        tokens = self._kernels.feed(inputs, self._rows.state)
        limit = self._kernels.packed_spans_limit(self._heads, size)
        plans = [
            self._kernels.plan_attention(
                words[4 * size + i * limit :], self._rows.state.table, inputs[1], self._heads, c
            )
            for i, c in enumerate(causal)
        ]
        return Batch(tokens, inputs[1], inputs[2], *plans)

    def _load_draws(self, step: Step, layout: Layout) -> tuple[list[Sequence], dict[int, Constraint]]:
        decodes, completed = len(step.decodes), set(step.completed)
        which = np.array([True] * decodes + [chunk.sequence in completed for chunk in step.chunks])
        sampled = layout.sequences[:decodes] + step.completed
        if not sampled:
            return [], {}
        spans = layout.spans
        last_tokens = spans.counts.cumsum(dtype=np.int32) - 1
        draws = self._rows.draws(spans.rows[which], last_tokens[which], spans.end_keys[which] - 1)
        words = np.zeros((self._sampling.size_for(len(draws)), DRAW_WORDS), np.int32)
        words[len(draws) :, 0] = -1
        words[: len(draws)] = draws.view(np.int32).reshape(-1, DRAW_WORDS)
        self._sampling.load(words.ravel(), len(words))
        return sampled, {s.row: s.request.constraint for s in sampled if s.request.constraint is not None}

    def _score_prompts(self, chunks: list[Chunk], layout: Layout) -> list[scoring.PendingScores]:
        if not chunks:
            return []
        # Added to a position, this gives its token's place in the batch.
        shifts = dict(
            zip(layout.sequences, layout.spans.counts.cumsum() - layout.spans.end_keys, strict=True)
        )
        sources = np.concatenate([np.arange(start, end) + shifts[s] for s, start, end in chunks])
        targets = np.concatenate([s.tokens[start + 1 : end + 1] for s, start, end in chunks])
        top = max(chunk.sequence.request.top_logprobs for chunk in chunks)
        pieces = []
        for source, target in upload(np.stack((sources, targets)), self._device).split(scoring.PIECE, dim=1):
            pieces.append(scoring.score(self.logits_at(source), target, top))
        return pieces

    # What follows is captured in graphs: it reads nothing but its upload and buffers that never move.

    def _run_forward(self, words: Tensor, size: int) -> None:
        batch = self._unpack(words, size, causal=[True] if self._encoding is None else [True, False])
        self._hidden[:size] = self._model.forward(batch, self.cache)

    def _run_encoder(self, model: EncoderDecoder, words: Tensor, size: int) -> None:
        model.encode(self._unpack(words, size, causal=[False]), self.cache)

    def _run_sampling(self, words: Tensor, size: int) -> None:
        draws = words[: size * DRAW_WORDS].view(size, DRAW_WORDS)
        logits = self._model.logits(self._hidden.index_select(0, draws[:, 1]), self._logits[:size])
        self._tokens[:size] = self._kernels.sample(logits, draws, self._rows.state)
