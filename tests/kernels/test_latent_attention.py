"""Latent attention against its reference, over shuffled slots in a pool that is otherwise NaN."""

import numpy as np
import pytest
import torch
from slotline.server.kernels import reference
from slotline.server.kernels.interface import Heads, Norm, Spans

from .conftest import exact


@pytest.mark.parametrize(
    ("heads", "rank", "turned", "sequences", "shared"),
    [
        (20, 512, 64, [(1, 140), (1, 200), (1, 1), (15, 45)], [(0, 2, 130)]),
        (36, 72, 24, [(1, 200), (3, 3)], []),  # more heads than one program of a split takes
    ],
)
def test_attend_latents(gpu, target, heads, rank, turned, sequences, shared):
    counts, ends = np.array(sequences, np.int32).T
    shape, tokens, used = Heads(heads, 1, rank + turned), int(counts.sum()), int(ends.sum())
    order = torch.randperm(2 * used)[:used].int()
    table = torch.nn.utils.rnn.pad_sequence(order.split(ends.tolist()), True, 2**30)
    for first, count, keys in shared:
        table[first : first + count, :keys] = table[first, :keys].clone()
    cache = target.random(1, 2 * used, 1, shape.size).fill_(torch.nan)
    cache[:, order] = target.random(1, used, 1, shape.size)
    spans = Spans(np.arange(len(ends), dtype=np.int32), counts, np.zeros_like(ends), ends, shared)
    positions = torch.cat([torch.arange(end - count, end) for count, end in sequences]).int()
    queries, scale = target.random(tokens + 2, heads, shape.size, scale=2), shape.size**-0.5

    packed = torch.from_numpy(reference.pack_spans(spans, shape, tokens, True))
    plan = reference.plan_attention(packed, table, positions, shape, True)
    expected = reference.attend_latents(exact(queries[:tokens]), exact(cache), plan, scale, rank)

    packed, padded = gpu.pack_spans(spans, shape, tokens + 2, True), [*positions.tolist(), 0, 0]
    plan = gpu.plan_attention(target.ints(packed), target.ints(table), target.ints(padded), shape, True)
    plan.parts.fill_(torch.nan)
    target.check(gpu.attend_latents(queries, cache, plan, scale, rank)[:tokens], expected)


def test_store_latents(gpu, target):
    latents, turning = target.random(4, 152)[:, 56:], target.random(4, 6, 64)[..., 40:]
    queries, cache = target.random(4, 6, 96), target.random(1, 9, 1, 96)
    positions, slots = target.ints([5, 0, 2, 0]), target.ints([8, 0, 3, -1])
    rotary, gain = torch.randn(6, 24, device=target.device), 1 + target.random(72, scale=0.3)
    wide = [exact(tensor) for tensor in (latents, turning, queries, cache)]
    reference.store_latents(*wide, positions.cpu(), slots.cpu(), exact(rotary), Norm(exact(gain), 1e-2))
    gpu.store_latents(latents, turning, queries, cache, positions, slots, rotary, Norm(gain, 1e-2))
    target.check(queries, wide[2])
    target.check(cache[0], wide[3][0])
