"""A model that ends in pooling: a prompt gives one vector, and no token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.reference.layers import normalize
from .decoder import Decoder
from .encoder import Encoder
from .spec import Pooling
from .weights import Weights


class Pooled:
    def __init__(self, model: Encoder | Decoder, pooling: Pooling, weights: Weights) -> None:
        self.dimensions, self.dtype, self.memory = model.dimensions, model.dtype, model.memory
        self.forward = model.forward
        self._mode = pooling.mode
        self._norm = model.head.norm if isinstance(model, Decoder) else None
        hidden = model.dimensions.hidden_size
        shapes = {"pooler": (hidden, hidden), "classifier": (1, hidden)} if pooling.mode == "score" else {}
        self._head = [
            (
                weights.tensor(part, 0, shape, dtype=torch.float32),
                weights.bias(part, 0, shape[0], dtype=torch.float32),
            )
            for part, shape in shapes.items()
        ]

    def pool(self, hidden: Tensor, counts: Tensor) -> Tensor:
        """From `forward`'s result for spans of so many tokens, [spans, width] float32. It is not captured."""
        if self._mode in ("mean", "max"):
            return torch.segment_reduce(hidden.float(), self._mode, lengths=counts, unsafe=True)
        ends = counts.cumsum(0)
        x = hidden[ends - 1 if self._mode == "lasttoken" else ends - counts].float()
        if self._mode == "score":
            return F.linear(F.linear(x, *self._head[0]).tanh_(), *self._head[1])
        return x if self._norm is None else normalize(x, self._norm)
