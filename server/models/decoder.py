"""The forward pass of every decoder-only family: an embedding, layers of residual blocks, and a head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Norm
from .blocks.attention import AttentionBlock
from .blocks.dense import DenseBlock
from .blocks.dense_and_moe import DenseAndMixtureBlock
from .blocks.gated_delta import GatedDeltaBlock
from .blocks.latent_attention import LatentAttentionBlock
from .blocks.layer_inputs import LayerEmbeddingsBlock, LayerInputBlock
from .blocks.moe import MixtureBlock
from .blocks.pictures import PictureFeaturesBlock, embed_pictures, place_pictures
from .blocks.rescale import RescaleBlock
from .blocks.residual import Block, Parallel, Residual, Step
from .interface import Batch, Dimensions
from .memory import Memory
from .rope import RopeTables
from .spec import (
    DecoderSpec,
    Dense,
    DenseAndMixture,
    Extra,
    GatedDelta,
    LatentAttention,
    LayerEmbeddings,
    LayerInput,
    Mixture,
    PictureFeatures,
    Rescale,
)
from .weights import Weights

# The block that each spec stands for.
_FEED_FORWARDS: dict[type, Any] = {
    Dense: DenseBlock,
    Mixture: MixtureBlock,
    DenseAndMixture: DenseAndMixtureBlock,
}
_EXTRAS: dict[type, Any] = {
    LayerEmbeddings: LayerEmbeddingsBlock,
    LayerInput: LayerInputBlock,
    Rescale: RescaleBlock,
    PictureFeatures: PictureFeaturesBlock,
}


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, context_length: int) -> None:
        self.dimensions = Dimensions(spec.hidden_size, spec.vocab_size, context_length)
        self.dtype = weights.dtype
        self._spec = spec
        self._kernels = weights.kernels
        self._layers: list[list[Step]] = []
        tables, memory = RopeTables(weights, context_length), []
        for index, layer in enumerate(spec.layers):
            mixer = self._load_mixer(weights, index, tables)
            blocks = {"attention": mixer, "feed_forward": self._load_feed_forward(weights, index)}
            if mixer.memory is not None:
                memory.append(mixer.memory)
            before, after = (
                self._load_extras(specs, weights, index) for specs in (layer.before, layer.after)
            )
            self._layers.append([*before, *self._connect(blocks, weights, index), *after])
        self.memory = Memory(tuple(memory), short_length=tables.short_length)
        self._rope_axes = torch.tensor(2 * spec.rope_axes, device=weights.device) if spec.rope_axes else None
        self._load_ends(weights)

    def forward(self, batch: Batch) -> Tensor:
        batch = place_pictures(batch, self._rope_axes)
        x = self._embed(batch)  # [T, hidden]: the residual stream, changed in place
        for layer in self._layers:
            batch.pause()
            for block in layer:
                x = block(x, batch)
        return x

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        logits = self.head(hidden, out=out)
        if cap := self._spec.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def final_norm(self, hidden: Tensor) -> Tensor:
        """What `logits` does first."""
        assert self.head.norm is not None
        return self._kernels.norm(hidden, self.head.norm)

    def _embed(self, batch: Batch) -> Tensor:
        x = self.embedding.index_select(0, batch.tokens)
        if self._spec.embedding_scale != 1:
            x *= self._spec.embedding_scale
        x = embed_pictures(x, batch)
        if self._positions is not None:
            x += self._positions.index_select(0, batch.positions)
        return x if self._embedding_norm is None else self._kernels.norm(x, self._embedding_norm)

    def _load_mixer(
        self, weights: Weights, index: int, tables: RopeTables
    ) -> AttentionBlock | LatentAttentionBlock | GatedDeltaBlock:
        spec, norm = self._spec.layers[index].mixer, self._norm(weights, "attention_norm", index)
        if isinstance(spec, GatedDelta):
            return GatedDeltaBlock.load(spec, weights, index, norm)
        if isinstance(spec, LatentAttention):
            return LatentAttentionBlock.load(spec, self._spec.heads, weights, index, norm, tables)
        return AttentionBlock.load(spec, self._spec.heads, weights, index, norm, tables)

    def _load_feed_forward(self, weights: Weights, index: int) -> Block:
        spec, norm = self._spec.layers[index].feed_forward, self._norm(weights, "feed_forward_norm", index)
        block: Block = _FEED_FORWARDS[type(spec)].load(spec, weights, index, norm)
        return block

    def _load_extras(self, specs: Sequence[Extra], weights: Weights, index: int) -> list[Step]:
        return [_EXTRAS[type(spec)].load(spec, weights, index, self._spec.hidden_size) for spec in specs]

    def _connect(self, blocks: dict[str, Block], weights: Weights, index: int) -> Sequence[Step]:
        residuals = []
        for name, block in blocks.items():
            after = self._norm(weights, f"{name}_post_norm", index) if self._spec.post_norms else None
            residuals.append(Residual.of(block, weights, after))
        return [Parallel(residuals)] if self._spec.parallel_blocks else residuals

    def _load_ends(self, weights: Weights) -> None:
        spec = self._spec
        self.embedding, self.head = weights.embedding_and_head(self._norm(weights, "final_norm"))
        self._positions = None
        if spec.learned_positions:
            self._positions = weights.tensor("positions", 0, (spec.context_length, spec.hidden_size))
        self._embedding_norm = self._norm(weights, "embedding_norm") if spec.embedding_norm else None

    def _norm(self, weights: Weights, part: str, index: int = 0) -> Norm:
        return weights.norm(part, index, centered=self._spec.centered_norms)
