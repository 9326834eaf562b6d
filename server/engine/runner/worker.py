"""Runs the model over a batch, in the memory that it declares. It knows no request, so followers have one."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...checkpoints.adapters import AdapterBank
from ...kernels.interface import POSITIONS, ROPE_POSITIONS, SLOTS, Heads, Ints, Kernels, Spans
from ...models.interface import Batch, EncoderDecoder, KVCache, Model, Pictures, States
from ...models.lora import Selection
from ...models.memory import KeysAndValues
from ..cache.pools import PoolSizes
from .batch import HostBatch
from .graphs import Direct, Function, Graphs, Program
from .pictures import IN_PICTURE, Features
from .rows import Rows
from .threads import Threads, step_work
from .transfer import upload


class _Keys(Enum):
    """Those that a token attends to."""

    EARLIER = auto()
    WINDOW = auto()
    OWN_SPAN = auto()  # an encoder's, in both directions
    ENCODED = auto()  # a decoder's cross-attention


class _Attention(NamedTuple):
    """Layers that agree in this share one plan."""

    keys: _Keys
    heads: Heads
    whole_pictures: bool = False

    @property
    def causal(self) -> bool:
        return self.keys in (_Keys.EARLIER, _Keys.WINDOW)


class Worker:
    """A forward pass leaves its result in `hidden`."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        rows: Rows,
        step_tokens: int,
        kv_dtype: torch.dtype,
        adapters: AdapterBank | None = None,
    ) -> None:
        self.model = model
        self.kernels = kernels
        self.rows = rows
        self.device = rows.device
        self.between_layers: Callable[[], None] = lambda: None
        self.hidden = torch.zeros(
            step_tokens, model.dimensions.hidden_size, dtype=model.dtype, device=self.device
        )
        self.programs: list[Program] = []
        self._memory = model.memory
        self._kv_dtype = kv_dtype
        self._loaded: list[Program] = []
        self.features: Features | None = None  # if this rank encodes pictures
        self._seen: tuple[Pictures, Tensor] | None = None  # while a step with pictures runs; with its bounds
        self._threads = Threads(torch.get_num_threads()) if self.device.type == "cpu" else None
        self.allocate(PoolSizes(1, 1, 1))

        layers = [layer for layer in self._memory.layers if isinstance(layer, KeysAndValues)]
        keys = _Keys.OWN_SPAN if self._memory.bidirectional else _Keys.EARLIER
        self._attentions = {
            layer: _Attention(
                _Keys.WINDOW if self._memory.table_of(layer) else keys, layer.heads, layer.whole_pictures
            )
            for layer in layers
        }
        self._decoder_plans = list(dict.fromkeys(self._attentions.values()))
        if isinstance(model, EncoderDecoder):
            self._decoder_plans.append(_Attention(_Keys.ENCODED, layers[0].heads))
            self._encoder_plans = [_Attention(_Keys.OWN_SPAN, layers[0].heads)]
            self._encoder = self._add_forward(partial(self._run_encoder, model), self._encoder_plans)
        self._decoder = self._add_forward(self._run_decoder, self._decoder_plans)
        self.adapters = adapters
        if adapters is not None:  # It has graphs of its own, so that steps without adapters pay nothing.
            limit = partial(kernels.packed_adapters_limit, adapters=adapters.slots)
            self._adapted = self.add_program(
                partial(self._run_adapted, adapters.selection),
                step_tokens,
                lambda size: self._offsets(self._decoder_plans, size)[-1] + limit(size),
            )

    def add_program(self, function: Function, largest: int, words: Callable[[int], int]) -> Program:
        on_gpu = self.device.type == "cuda"
        self.programs.append(Graphs(function, largest, words, self.device) if on_gpu else Direct(function))
        return self.programs[-1]

    def add_pass(self, function: Callable[[Batch], None], largest: int) -> Callable[[HostBatch], None]:
        """For work over the model's memory that this rank does alone. The result launches it."""
        plans = self._decoder_plans
        program = self.add_program(
            lambda words, size: function(self._batch(words, size)),
            largest,
            lambda size: self._offsets(plans, size)[-1],
        )
        return lambda batch: self._upload(program, batch, plans).run()

    def allocate(self, sizes: PoolSizes) -> None:
        """Graphs hold the tensors' addresses, so they are captured after this."""
        self.tensors: list[tuple[Tensor, ...]] = []  # by layer
        unit_bytes = [0, 0, 0]
        shapes: list[tuple[tuple[int, ...], torch.dtype]]
        for layer in self._memory.layers:
            if isinstance(layer, KeysAndValues):
                pool = self._memory.table_of(layer)
                shapes = [((layer.planes, sizes[pool], layer.heads.kv, layer.heads.size), self._kv_dtype)]
            else:
                pool = 2
                shapes = [
                    ((sizes.states, *layer.recurrence), torch.float32),
                    ((sizes.states, *layer.convolution), self.model.dtype),
                ]
            self.tensors.append(tuple(self.hidden.new_empty(shape, dtype=dtype) for shape, dtype in shapes))
            unit_bytes[pool] += sum(tensor.nbytes for tensor in self.tensors[-1]) // sizes[pool]
        self.slot_bytes = PoolSizes(*unit_bytes)

    def load(self, batch: HostBatch) -> None:
        """Uploads what `run` will read."""
        self.rows.reuse(batch.prefixes)
        for slot, words in batch.loads:
            assert self.adapters is not None
            self.adapters.install(slot, words)
        program = self._adapted if len(batch.adapters) else self._decoder
        self._loaded = [self._upload(program, batch, self._decoder_plans)]
        self._next = batch
        if batch.encoder is not None:
            self._loaded.insert(0, self._upload(self._encoder, batch.encoder, self._encoder_plans))

    def run(self) -> None:
        batch = self._next
        del self._next  # It may hold pixels or an adapter, which must not outlive the step.
        self._seen = self._see(batch) if batch.pictures.size else None
        try:
            with self._threads.adapting(step_work(batch)) if self._threads else nullcontext():
                for program in self._loaded:
                    program.run(replay=self._seen is None)
        finally:
            self._seen = None

    def _see(self, batch: HostBatch) -> tuple[Pictures, Tensor]:
        rows = np.vstack((batch.inputs[ROPE_POSITIONS], batch.pictures[IN_PICTURE + 1 :]))
        padding = self._decoder.size_for(rows.shape[1]) - rows.shape[1]
        *axes, bounds = upload(np.pad(rows, ((0, 0), (0, padding))), self.device)
        places = upload(np.flatnonzero(batch.pictures[IN_PICTURE]), self.device)
        features = self.features.of(batch.pieces) if self.features else None
        return Pictures(places, torch.stack(axes).long(), features), bounds

    def recover(self, error: Exception) -> None:
        """Makes ready for the steps after one that failed. Raises if there can be none."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _add_forward(self, function: Function, plans: list[_Attention]) -> Program:
        return self.add_program(function, len(self.hidden), lambda size: self._offsets(plans, size)[-1])

    def _offsets(self, plans: list[_Attention], size: int) -> list[int]:
        """Where an upload's parts end: the inputs, each attention, then the states. Adapters follow."""
        ends = [(SLOTS + self._memory.tables) * size]
        ends[0] += -ends[0] % 4
        for plan in plans:
            ends.append(ends[-1] + self.kernels.packed_spans_limit(plan.heads, size))
        states = self.kernels.packed_states_limit(size) * self._memory.has_states
        return [*ends, ends[-1] + states + -states % 4]

    def _upload(self, program: Program, batch: HostBatch, plans: list[_Attention]) -> Program:
        height, count = batch.inputs.shape
        size = program.size_for(count)
        parts = [
            self.kernels.pack_spans(self._spans(batch.spans, p.keys), p.heads, size, p.causal) for p in plans
        ]
        starts = self._offsets(plans, size)
        if self._memory.has_states:
            parts.append(self.kernels.pack_states(batch.states[0], batch.states[1:], size))
        if len(batch.adapters):
            parts.append(self.kernels.pack_adapters(batch.adapters.repeat(batch.spans.counts), size))
        words: Ints = np.zeros(starts[len(parts) - 1] + len(parts[-1]), np.int32)
        padded = words[: height * size].reshape(height, size)
        padded[:, :count], padded[SLOTS:, count:] = batch.inputs, -1
        for start, part in zip(starts, parts, strict=False):
            words[start : start + len(part)] = part
        program.load(words, size)
        return program

    def _spans(self, spans: Spans, keys: _Keys) -> Spans:
        if keys is _Keys.ENCODED:
            return Spans(spans.rows, spans.counts, np.zeros_like(spans.first_keys), spans.first_keys)
        if keys is _Keys.WINDOW:  # Rows share no prefix here: the first one's slots may be gone.
            first_keys = np.maximum(0, spans.end_keys - spans.counts - (self._memory.window - 1))
            return Spans(spans.rows, spans.counts, first_keys, spans.end_keys)
        return spans

    # What follows is captured in graphs: it reads nothing but its upload and buffers that never move.

    def _unpack(self, words: Tensor, size: int, plans: list[_Attention]) -> tuple[Tensor, Tensor, list[Any]]:
        """Returns the inputs, their token ids, and the kernels' plans."""
        state, height = self.rows.state, SLOTS + self._memory.tables
        inputs = words[: height * size].view(height, size)
        tokens = self.kernels.feed(inputs, state)
        made = [
            self.kernels.plan_attention(
                words[start:],
                state.tables[int(plan.keys is _Keys.WINDOW)],
                inputs[POSITIONS],
                plan.heads,
                plan.causal,
                bounds=self._seen[1] if self._seen and plan.whole_pictures else None,
            )
            for start, plan in zip(self._offsets(plans, size), plans, strict=False)
        ]
        return inputs, tokens, made

    def _run_decoder(self, words: Tensor, size: int) -> None:
        batch = replace(
            self._batch(words, size), pause=self.between_layers, pictures=self._seen and self._seen[0]
        )
        self.hidden[:size] = self.model.forward(batch)

    def _run_adapted(self, selection: Selection, words: Tensor, size: int) -> None:
        selection.packed = words[self._offsets(self._decoder_plans, size)[-1] :]
        try:
            self._run_decoder(words, size)
        finally:
            selection.packed = None

    def _batch(self, words: Tensor, size: int) -> Batch:
        inputs, tokens, made = self._unpack(words, size, self._decoder_plans)
        plans, slots = dict(zip(self._decoder_plans, made, strict=True)), inputs[SLOTS:].unbind()
        states = None
        if self._memory.has_states:
            states = self.kernels.plan_states(
                words[self._offsets(self._decoder_plans, size)[-2] :], self.rows.count
            )
        memory = [
            KVCache(tensors[0], slots[self._memory.table_of(layer)], plans[self._attentions[layer]])
            if isinstance(layer, KeysAndValues)
            else States(tensors[0], tensors[1], states)
            for layer, tensors in zip(self._memory.layers, self.tensors, strict=True)
        ]
        cross = plans.get(_Attention(_Keys.ENCODED, self._decoder_plans[0].heads))
        return Batch(tokens, inputs[POSITIONS], inputs[ROPE_POSITIONS], memory, cross)

    def _run_encoder(self, model: EncoderDecoder, words: Tensor, size: int) -> None:
        inputs, tokens, (plan,) = self._unpack(words, size, self._encoder_plans)
        memory = [KVCache(tensor, inputs[SLOTS], plan) for (tensor,) in self.tensors]
        model.encode(
            Batch(tokens, inputs[POSITIONS], inputs[ROPE_POSITIONS], memory, None, self.between_layers)
        )
