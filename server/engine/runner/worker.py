"""Runs the model over a step's batch. It knows no request, so a tensor-parallel follower has one too."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Ints, Kernels, Spans
from ...models.interface import Batch, EncoderDecoder, Model
from .graphs import Direct, Function, Graphs, Program
from .rows import Prefix, Rows


class Passes:
    """`inputs` are [4, T]: token ids, positions, slots and rows. A pass leaves its result in `hidden`."""

    def __init__(
        self, model: Model, kernels: Kernels, rows: Rows, step_tokens: int, kv_dtype: torch.dtype
    ) -> None:
        self.model = model
        self.kernels = kernels
        self.rows = rows
        self.device = rows.device
        self.between_layers: Callable[[], None] = lambda: None
        self._kv_dtype = kv_dtype
        self.hidden = torch.zeros(
            step_tokens, model.dimensions.hidden_size, dtype=model.dtype, device=self.device
        )
        self.allocate_cache(1)
        self._heads = model.dimensions.heads
        self.programs: list[Program] = []
        self._decoder = self.add_program(self._run_decoder, step_tokens, self._batch_words)
        self._encoder = None
        if isinstance(model, EncoderDecoder):
            self._encoder = self.add_program(
                partial(self._run_encoder, model), step_tokens, self._batch_words
            )

    @property
    def has_encoder(self) -> bool:
        return self._encoder is not None

    def add_program(self, function: Function, largest: int, words: Callable[[int], int]) -> Program:
        on_gpu = self.device.type == "cuda"
        self.programs.append(Graphs(function, largest, words, self.device) if on_gpu else Direct(function))
        return self.programs[-1]

    def allocate_cache(self, slots: int) -> None:
        """Graphs hold the cache's address, so they are captured after this."""
        layers, heads = self.model.dimensions.layers, self.model.dimensions.heads
        self.cache = self.hidden.new_empty(layers, 2, slots, heads.kv, heads.size, dtype=self._kv_dtype)

    def encode(self, inputs: Ints, spans: Spans) -> None:
        assert self._encoder is not None
        self._upload(self._encoder, inputs, [spans])
        self._encoder.run()

    def load(self, prefixes: list[Prefix], inputs: Ints, spans: Spans) -> None:
        """Uploads what `run` will read. `prefixes` are the cached slots that rows start with."""
        self.rows.reuse(prefixes)
        attention = [spans]
        if self._encoder is not None:  # the same tokens also attend to their prompts
            attention.append(
                Spans(spans.rows, spans.counts, np.zeros_like(spans.first_keys), spans.first_keys)
            )
        self._upload(self._decoder, inputs, attention)

    def run(self) -> None:
        self._decoder.run()

    def recover(self, error: Exception) -> None:
        """Makes ready for the steps after one that failed. Raises if there can be none."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _upload(self, program: Program, inputs: Ints, attention: list[Spans]) -> None:
        """The padded inputs, then each attention's spans, at offsets that the size decides."""
        count = inputs.shape[1]
        size = program.size_for(count)
        padded = np.zeros((4, size), np.int32)
        padded[2, count:] = -1
        padded[:, :count] = inputs
        packs = [self.kernels.pack_spans(spans, self._heads, size) for spans in attention]
        limit = self.kernels.packed_spans_limit(self._heads, size)
        packs[:-1] = [np.pad(pack, (0, limit - len(pack))) for pack in packs[:-1]]
        program.load(np.concatenate((padded.ravel(), *packs)), size)

    def _batch_words(self, size: int) -> int:
        return 4 * size + 2 * self.kernels.packed_spans_limit(self._heads, size)

    # What follows is captured in graphs: it reads nothing but its upload and buffers that never move.

    def _unpack(self, words: Tensor, size: int, causal: list[bool]) -> Batch:
        inputs, state = words[: 4 * size].view(4, size), self.rows.state
        tokens = self.kernels.feed(inputs, state)
        limit = self.kernels.packed_spans_limit(self._heads, size)
        own, *cross = [
            self.kernels.plan_attention(words[4 * size + i * limit :], state.table, inputs[1], self._heads, c)
            for i, c in enumerate(causal)
        ]
        return Batch(tokens, inputs[1], inputs[2], own, cross[0] if cross else None, self.between_layers)

    def _run_decoder(self, words: Tensor, size: int) -> None:
        batch = self._unpack(words, size, causal=[True] if self._encoder is None else [True, False])
        self.hidden[:size] = self.model.forward(batch, self.cache)

    def _run_encoder(self, model: EncoderDecoder, words: Tensor, size: int) -> None:
        model.encode(self._unpack(words, size, causal=[False]), self.cache)
