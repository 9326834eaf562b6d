"""The forward passes of an encoder-decoder with relative position biases.

A decoder layer's cache serves both of its attentions: the prompt's slots hold the keys and values made from
the encoder's output, and the answer's slots hold the layer's own.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.interface import Scoring
from .blocks.dense import DenseBlock
from .interface import Batch, Dimensions, KVCache
from .linear import Linear
from .memory import KeysAndValues, Memory
from .spec import EncoderDecoderSpec
from .weights import Weights


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: Linear
    out: Linear
    feed_forward: DenseBlock


@dataclass(frozen=True, slots=True)
class _CrossAttention:
    query: Linear
    kv: Linear  # of the encoder's output, before its last norm
    out: Linear


class Seq2Seq:
    def __init__(self, spec: EncoderDecoderSpec, weights: Weights, context_length: int) -> None:
        self.dimensions = Dimensions(spec.hidden_size, spec.vocab_size, context_length)
        self.memory = Memory((KeysAndValues(spec.heads),) * spec.decoder_layers, spec.start_token)
        self.dtype = weights.dtype
        self._head_size = spec.heads.size
        self._kernels = weights.kernels
        hidden, inner = spec.hidden_size, spec.heads.query * spec.heads.size

        def layer(stack: str, i: int) -> _Layer:
            attention_norm = weights.norm(f"{stack}.attention_norm", i)
            feed_forward_norm = weights.norm(f"{stack}.feed_forward_norm", i)
            return _Layer(
                weights.linear(f"{stack}.qkv", i, (3 * inner, hidden), norm=attention_norm),
                weights.linear(f"{stack}.out", i, (hidden, inner)),
                DenseBlock.load(spec.feed_forward, weights, i, feed_forward_norm, f"{stack}."),
            )

        def scoring(stack: str, causal: bool) -> Scoring:
            biases = weights.tensor(f"{stack}.distance_bias", 0, (spec.distance_buckets, spec.heads.query))
            buckets = _buckets(spec.distance_buckets, spec.max_distance, causal)
            return Scoring(
                1.0, distance_bias=weights.computed(lambda: biases[buckets].float().t().contiguous())
            )

        self._encoder = [layer("encoder", i) for i in range(spec.encoder_layers)]
        self._decoder = [layer("decoder", i) for i in range(spec.decoder_layers)]
        encoder_norm = weights.norm("encoder.final_norm")
        self._cross = [
            _CrossAttention(
                weights.linear("cross.query", i, (inner, hidden), norm=weights.norm("cross.norm", i)),
                weights.linear("cross.kv", i, (2 * inner, hidden), norm=encoder_norm),
                weights.linear("cross.out", i, (hidden, inner)),
            )
            for i in range(spec.decoder_layers)
        ]
        self._encoder_scoring = scoring("encoder", causal=False)
        self._decoder_scoring = scoring("decoder", causal=True)
        self._cross_scoring = Scoring(1.0)
        self._embedding, self._head = weights.embedding_and_head(weights.norm("decoder.final_norm"))

    def encode(self, batch: Batch) -> None:
        x = self._embedding.index_select(0, batch.tokens)
        for layer in self._encoder:
            # No later step needs the encoder's own keys, so one layer's slots serve as scratch for all.
            x = self._attend_to_self(layer, x, batch, batch.memory[0], self._encoder_scoring)
            x = layer.feed_forward.write(layer.feed_forward.up(x), x)
        for cross, kv in zip(self._cross, batch.memory, strict=True):
            self._kernels.rotate_and_store(cross.kv(x), kv.cache, batch.positions, kv.slots)

    def forward(self, batch: Batch) -> Tensor:
        x = self._embedding.index_select(0, batch.tokens)
        for layer, cross, kv in zip(self._decoder, self._cross, batch.memory, strict=True):
            x = self._attend_to_self(layer, x, batch, kv, self._decoder_scoring)
            queries = cross.query(x).unflatten(1, (-1, self._head_size))
            attended = self._kernels.attend(queries, kv.cache, batch.cross_attention, self._cross_scoring)
            x = cross.out(attended, x)
            x = layer.feed_forward.write(layer.feed_forward.up(x), x)
        return x

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        return self._head(hidden, out=out)

    def _attend_to_self(
        self, layer: _Layer, x: Tensor, batch: Batch, kv: KVCache, scoring: Scoring
    ) -> Tensor:
        batch.pause()
        queries = self._kernels.rotate_and_store(layer.qkv(x), kv.cache, batch.positions, kv.slots)
        return layer.out(self._kernels.attend(queries, kv.cache, kv.plan, scoring), x)


def _buckets(count: int, reach: int, causal: bool) -> Tensor:
    """The bucket of each distance (key position - query position) from -reach to reach.

    A direction's buckets count single steps through their first half, then grow geometrically up to `reach`.
    """
    distances = torch.arange(-reach, reach + 1)
    each_way = count if causal else count // 2
    single = each_way // 2
    steps = distances.abs()
    # In float32, as in training: a distance on a bucket's edge must round the same way.
    growth = torch.log(steps.clamp(min=single) / single) / math.log(reach / single)
    far = (single + (growth * (each_way - single)).long()).clamp(max=each_way - 1)
    buckets = torch.where(steps < single, steps, far)
    return buckets if causal else buckets + each_way * (distances > 0)
