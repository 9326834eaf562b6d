"""LoRA's low-rank terms in torch, an adapter at a time."""

from torch import Tensor

from ..interface import Activation, Ints, Lora
from .layers import finish


def pack_adapters(adapters: Ints, size: int) -> Ints:
    return adapters


def packed_adapters_limit(size: int, adapters: int) -> int:
    return size


def add_lora(
    x: Tensor, y: Tensor, lora: Lora, packed: Tensor, activation: Activation | None, gated: bool
) -> Tensor:
    ranks = lora.ranks.tolist()
    for adapter in set(packed[: len(x)].tolist()) - {-1}:
        if rank := ranks[adapter]:
            tokens = (packed[: len(x)] == adapter).nonzero()[:, 0]
            y.index_add_(0, tokens, x[tokens] @ lora.down[adapter, :rank].T @ lora.up[adapter, :rank])
    return finish(y, activation, gated, None, None)
