"""A multi-token prediction (MTP) layer: one more decoder layer, which guesses the token after the next."""

from dataclasses import replace

import torch
from torch import Tensor

from .blocks.residual import Residual
from .decoder import Decoder
from .interface import Batch
from .spec import DecoderSpec
from .weights import Weights


class Predictor(Decoder):
    """It shares its target's embedding and head, and has the last layer of a batch's memory.

    Its methods take normed hidden states [T, hidden], and a batch of the tokens that follow those.
    """

    def __init__(self, spec: DecoderSpec, weights: Weights, target: Decoder) -> None:
        assert spec.predictor is not None
        self.embedding, self.head = target.embedding, replace(target.head, norm=None)
        super().__init__(replace(spec, layers=(spec.predictor,)), weights, target.dimensions.context_length)

    def store(self, batch: Batch, hidden: Tensor) -> None:
        """Only writes the keys and values."""
        batch, attention = self._own(batch, hidden), self._layers[0][0]
        assert isinstance(attention, Residual)
        attention.read(self._embed(batch), batch)

    def predict(self, batch: Batch, hidden: Tensor, logits: Tensor) -> Tensor:
        """Fills the logits, and returns the hidden states for a further guess."""
        hidden = self._kernels.norm(self.forward(self._own(batch, hidden)), self._final_norm)
        self.logits(hidden, logits)
        return hidden

    def _own(self, batch: Batch, hidden: Tensor) -> Batch:
        return replace(batch, memory=batch.memory[-1:], carried={"hidden": hidden})

    def _embed(self, batch: Batch) -> Tensor:
        parts = self.embedding.index_select(0, batch.tokens), batch.carried["hidden"]
        return self._join(torch.cat(list(map(self._kernels.norm, parts, self._input_norms)), dim=1))

    def _load_ends(self, weights: Weights) -> None:
        size = self._spec.hidden_size
        self._input_norms = weights.norm("predictor_embedding_norm"), weights.norm("predictor_hidden_norm")
        self._join = weights.linear("predictor_join", 0, (size, 2 * size))
        self._final_norm = weights.norm("final_norm")


class WithPredictor:
    """The `Model` of a decoder and its predictor. It is not shared out: the leader has all of the latter."""

    def __init__(self, target: Decoder, spec: DecoderSpec, weights: Weights) -> None:
        self.predictor = Predictor(spec, weights, target)
        self.dimensions, self.dtype = target.dimensions, target.dtype
        self.memory = replace(target.memory, layers=target.memory.layers + self.predictor.memory.layers)
        self.forward, self.logits, self.final_norm = target.forward, target.logits, target.final_norm
