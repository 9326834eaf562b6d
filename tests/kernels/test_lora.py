"""LoRA's kernels against their reference, with garbage in every rank that is not in use."""

import numpy as np
import pytest
import torch
from slotline.server.checkpoints.adapters import nonzero_spans
from slotline.server.kernels import reference
from slotline.server.kernels.interface import Lora

from .conftest import exact


@pytest.mark.parametrize(
    ("count", "depth", "activation", "gated"),
    [(1, 2048, None, False), (37, 200, "silu", True), (21, 1024, "gelu", False), (300, 72, None, False)],
)
def test_mixed_adapters(gpu, target, count, depth, activation, gated):
    ranks, adapters = [64, 0, 16, 32], np.random.default_rng(0).integers(-1, 4, count, np.int32)
    adapters[0] = 0
    down, up = target.random(4, 80, depth, scale=depth**-0.5), target.random(4, 80, 272, scale=0.2)
    up[0, :16, 100:], up[0, 32:, :260], up[3, 16:, 136:] = 0, 0, 0  # as where a matrix joins several modules
    spans = target.ints(torch.stack([nonzero_spans(own) for own in up]))
    for adapter, rank in enumerate(ranks):
        down[adapter, rank:], up[adapter, rank:] = torch.nan, torch.nan
    x, y = target.random(count + 3, depth), target.random(count + 3, 272)
    wide = Lora(exact(down), exact(up), torch.tensor(ranks), spans)
    expected = reference.add_lora(
        exact(x[:count]), exact(y[:count]), wide, torch.tensor(adapters), activation, gated
    )
    packed = gpu.pack_adapters(adapters, len(x))
    assert len(packed) <= gpu.packed_adapters_limit(len(x), 4)
    found = gpu.add_lora(
        x, y, Lora(down, up, target.ints(ranks), spans), target.ints(packed), activation, gated
    )
    target.check(found[:count], expected)
