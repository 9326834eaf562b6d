"""The forward pass of every decoder-only family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..kernels.interface import Norm, Scoring
from .feed_forward import DenseBlock, MixtureBlock
from .interface import Batch, Dimensions
from .linear import Linear, Writer
from .rope import Rotary
from .spec import DecoderSpec, Dense
from .weights import Weights


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: Linear
    rotary: Tensor | None
    head_norms: tuple[Norm, Norm] | None
    scoring: Scoring
    out: Writer
    up: Callable[[Tensor], Tensor]
    down: Writer


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, context_length: int) -> None:
        self.dimensions = Dimensions(
            len(spec.layers), spec.heads, spec.hidden_size, spec.vocab_size, context_length
        )
        self.dtype = weights.dtype
        self._spec = spec
        self._kernels = weights.kernels

        @cache
        def rotary_table(rotary: Rotary) -> Tensor:
            return weights.computed(lambda: rotary.table(context_length, weights.device))

        self._layers = [_load_layer(spec, weights, i, rotary_table) for i in range(len(spec.layers))]
        self._load_ends(weights)

    def _load_ends(self, weights: Weights) -> None:
        spec = self._spec
        final_norm = weights.norm("final_norm", centered=spec.centered_norms)
        self._embedding, self._head = weights.embedding_and_head(final_norm)
        self._positions = self._embedding_norm = None
        if spec.learned_positions:
            self._positions = weights.tensor("positions", 0, (spec.context_length, spec.hidden_size))
        if spec.embedding_norm:
            self._embedding_norm = weights.norm("embedding_norm", centered=spec.centered_norms)

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        kernels, parallel = self._kernels, self._spec.parallel_blocks
        x = self._embed(batch)  # [T, hidden]: the residual stream, changed in place
        for layer, kv in zip(self._layers, cache.unbind(), strict=True):
            batch.pause()
            queries = kernels.rotate_and_store(
                layer.qkv(x), kv, batch.positions, batch.slots, layer.rotary, layer.head_norms
            )
            attended = kernels.attend(queries, kv, batch.attention, layer.scoring)
            if parallel:
                inner = layer.up(x)
                x = layer.out(attended, x)
            else:
                x = layer.out(attended, x)
                inner = layer.up(x)
            x = layer.down(inner, x)
        return x

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        logits = self._head(hidden, out=out)
        if cap := self._spec.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def _embed(self, batch: Batch) -> Tensor:
        x = self._embedding.index_select(0, batch.tokens)
        if self._spec.embedding_scale != 1:
            x *= self._spec.embedding_scale
        if self._positions is not None:
            x += self._positions.index_select(0, batch.positions)
        return x if self._embedding_norm is None else self._kernels.norm(x, self._embedding_norm)


def _load_layer(
    spec: DecoderSpec, weights: Weights, index: int, rotary_table: Callable[[Rotary], Tensor]
) -> _Layer:
    attention, feed_forward = spec.layers[index].attention, spec.layers[index].feed_forward
    heads, hidden = spec.heads, spec.hidden_size

    def norm(part: str, width: int = hidden) -> Norm:
        return weights.norm(part, index, centered=spec.centered_norms, width=width)

    def writer(write: Writer, post_norm: str) -> Writer:
        write = weights.summed(write)
        if not spec.post_norms:
            return write
        kernels, after = weights.kernels, norm(post_norm)
        return lambda x, residual=None: kernels.norm(write(x), after, residual)

    qkv_shape = ((heads.query + 2 * heads.kv) * heads.size, hidden)
    qkv = weights.linear("qkv", index, qkv_shape, bias=attention.qkv_bias, norm=norm("attention_norm"))
    out = weights.linear("out", index, (hidden, heads.query * heads.size), bias=attention.out_bias)
    block: DenseBlock | MixtureBlock
    if isinstance(feed_forward, Dense):
        block = DenseBlock.load(feed_forward, weights, index, norm("feed_forward_norm"))
    else:
        block = MixtureBlock.load(feed_forward, weights, index, norm("feed_forward_norm"))
    return _Layer(
        qkv=qkv,
        rotary=rotary_table(attention.rotary) if attention.rotary else None,
        head_norms=(norm("query_norm", heads.size), norm("key_norm", heads.size))
        if attention.head_norms
        else None,
        scoring=Scoring(
            scale=heads.size**-0.5 if attention.scale is None else attention.scale,
            softcap=attention.softcap,
            slopes=weights.by_head(_alibi_slopes) if attention.alibi else None,
            window=attention.window,
        ),
        out=writer(out, "attention_post_norm"),
        up=block.read,
        down=writer(block.write, "feed_forward_post_norm"),
    )


def _alibi_slopes(heads: int) -> Tensor:
    """A geometric series over a power of two of heads; the other heads take the steps in between."""
    series = 1 << (heads.bit_length() - 1)
    steps = [i + 1.0 for i in range(series)] + [i + 0.5 for i in range(heads - series)]
    return torch.tensor([2 ** (-8 * step / series) for step in steps], dtype=torch.float32)
