"""The forward pass of an encoder that normalizes after each block, as BERT does.

A token of type t comes as its id + t * the vocabulary's size, so the engine needs to know nothing of types.
"""

from dataclasses import dataclass

from torch import Tensor

from ..kernels.interface import Norm, Scoring
from .interface import Batch, Dimensions
from .linear import Linear
from .memory import KeysAndValues, Memory
from .spec import EncoderSpec
from .weights import Weights


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: Linear
    out: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    feed_forward_norm: Norm


class Encoder:
    def __init__(self, spec: EncoderSpec, weights: Weights, context_length: int) -> None:
        self.dimensions = Dimensions(spec.hidden_size, spec.vocab_size, context_length)
        self.memory = Memory((KeysAndValues(spec.heads),), bidirectional=True)
        self.dtype = weights.dtype
        self._kernels = weights.kernels
        self._scoring = Scoring(spec.heads.size**-0.5)
        hidden, width, activation = spec.hidden_size, spec.feed_forward.width, spec.feed_forward.activation
        self._embedding = weights.tensor("embedding", 0, (spec.vocab_size, hidden))
        self._types = weights.tensor("token_types", 0, (spec.token_types, hidden))
        positions = weights.tensor("positions", 0, (spec.first_position + spec.context_length, hidden))
        self._positions = positions[spec.first_position :]
        self._embedding_norm = weights.norm("embedding_norm", centered=True)
        self._layers = [
            _Layer(
                weights.linear("qkv", i, (3 * hidden, hidden), bias=True),
                weights.linear("out", i, (hidden, hidden), bias=True),
                weights.norm("attention_norm", i, centered=True),
                weights.linear("up", i, (width, hidden), bias=True, activation=activation),
                weights.linear("down", i, (hidden, width), bias=True),
                weights.norm("feed_forward_norm", i, centered=True),
            )
            for i in range(spec.layers)
        ]

    def forward(self, batch: Batch) -> Tensor:
        kernels, (cache, slots, plan), size = self._kernels, batch.memory[0], len(self._embedding)
        x = self._embedding.index_select(0, batch.tokens % size)
        x += self._types.index_select(0, batch.tokens // size)
        x = kernels.norm(x.add_(self._positions.index_select(0, batch.positions)), self._embedding_norm)
        for layer in self._layers:
            batch.pause()
            queries = kernels.rotate_and_store(layer.qkv(x), cache, batch.positions, slots)
            x = layer.out(kernels.attend(queries, cache, plan, self._scoring), x)
            x = kernels.norm(x, layer.attention_norm)
            x = kernels.norm(layer.down(layer.up(x), x), layer.feed_forward_norm)
        return x
