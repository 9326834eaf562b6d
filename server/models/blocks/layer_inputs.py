"""Per-layer inputs: each token has a small embedding for every layer, which gates a block of that layer."""

from dataclasses import dataclass, replace

from torch import Tensor

from ...kernels.interface import Kernels, Norm
from ..interface import Batch
from ..linear import Linear
from ..spec import LayerEmbeddings, LayerInput
from ..weights import PerToken, Weights

_CARRIED = "layer_inputs"  # [T, layers * width]


@dataclass(frozen=True, slots=True)
class LayerEmbeddingsBlock:
    """Comes first, while the stream is still the tokens' embeddings, and leaves it as it is."""

    embed: PerToken

    @classmethod
    def load(cls, spec: LayerEmbeddings, weights: Weights, layer: int, hidden: int) -> "LayerEmbeddingsBlock":
        def load_embed() -> PerToken:
            table = weights.tensor("layer_embeddings", layer, (spec.vocab_size, spec.layers * spec.width))
            project = weights.linear("layer_projection", layer, (spec.layers * spec.width, hidden))
            norm = weights.norm("layer_projection_norm", layer, width=spec.width)
            # The projection is divided by sqrt(hidden) before its norm, which changes only how eps counts.
            norm, kernels = replace(norm, eps=norm.eps * hidden), weights.kernels

            def embed(x: Tensor, batch: Batch) -> Tensor:
                inputs = table.index_select(0, batch.tokens).mul_(spec.width**0.5)
                kernels.norm(project(x).view(-1, spec.width), norm, inputs.view(-1, spec.width))
                return inputs.mul_(0.5**0.5)

            return embed

        return cls(weights.from_leader(load_embed, spec.layers * spec.width))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        batch.carried[_CARRIED] = self.embed(x, batch)
        return x


@dataclass(frozen=True, slots=True)
class LayerInputBlock:
    """It is so small that every rank computes all of it."""

    kernels: Kernels
    columns: slice
    gate: Linear
    out: Linear
    post_norm: Norm

    @classmethod
    def load(cls, spec: LayerInput, weights: Weights, layer: int, hidden: int) -> "LayerInputBlock":
        return cls(
            weights.kernels,
            slice(layer * spec.width, (layer + 1) * spec.width),
            weights.linear("layer_input_gate", layer, (spec.width, hidden), activation=spec.activation),
            weights.linear("layer_input_out", layer, (hidden, spec.width)),
            weights.norm("layer_input_post_norm", layer),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        gated = self.gate(x).mul_(batch.carried[_CARRIED][:, self.columns])
        return self.kernels.norm(self.out(gated), self.post_norm, x)
