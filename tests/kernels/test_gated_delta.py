"""The gated delta rule's kernels, against its definition token by token."""

import os
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from slotline.server.kernels import cpu, reference
from slotline.server.kernels.interface import DeltaRule, Norm

from .conftest import TOLERANCE, Target

ODD, PUBLISHED = (2, 4, 24, 40), (1, 2, 128, 128)  # key heads, value heads, and their sizes
# Each span's tokens, the state that it reads and the one that it writes. State 7 is never touched.
STEPS = {
    "one decode": [(1, 3, 3)],
    "a few tokens": [(1, 0, 0), (2, 1, 4), (9, -1, 2), (1, 1, 5)],
    "drafts": [(1, 0, 0), (1, 0, 4), (1, 4, 2), (1, 3, 3), (1, 1, 1), (1, 1, 5)],
    "mixed": [(1, 0, 0), (2, 3, 3), (131, 1, 4), (64, -1, 2), (1, -1, 6), (8, 1, 5)],
}


def define(x, recurrence, history, spans, rule):
    """In float64. Returns the result, and writes the states."""
    _, heads, key_size, value_size = recurrence.shape
    keys, group = rule.key_heads * key_size, heads // rule.key_heads
    channels, z, b, a = x.split([2 * keys + heads * value_size, heads * value_size, heads, heads], dim=1)
    before, out, first = (recurrence, history), x.new_empty(len(x), heads, value_size), 0
    for count, read, write in spans:
        for head in range(heads):
            starts = (head // group * key_size, keys + head // group * key_size, 2 * keys + head * value_size)
            sizes = [key_size, key_size, value_size]
            own = torch.cat([start + torch.arange(size) for start, size in zip(starts, sizes, strict=True)])
            state, last = (t[read, head] if read >= 0 else torch.zeros_like(t[0, 0]) for t in before)
            for t in range(first, first + count):
                window = torch.cat((last, channels[t, None, own]))
                q, k, v = F.silu((window * rule.taps[:, own]).sum(0)).split(sizes)
                q, k = (u / (u @ u + 1e-6).sqrt() for u in (q, k))
                state = state * torch.exp(-rule.rates[head] * F.softplus(a[t, head] + rule.step_bias[head]))
                state, last = state + b[t, head].sigmoid() * k[:, None] * (v - k @ state), window[1:]
                out[t, head] = F.rms_norm(
                    q @ state / key_size**0.5, [value_size], rule.norm.weight, rule.norm.eps
                )
            recurrence[write, head], history[write, head] = state, last
        first += count
    return out.flatten(1) * F.silu(z)


def compare(kernels, target, shape, spans, padding=0, alike=False):
    torch.manual_seed(0)
    key_heads, heads, key_size, value_size = shape
    channels, (counts, *states) = 2 * key_heads * key_size + heads * value_size, np.array(spans, np.int32).T
    count = counts.sum()
    x = target.random(count + padding, channels + heads * (value_size + 2))
    if alike:  # one token over and over, written at nearly full strength
        x[:] = x[:1].clone()
        x[:, -2 * heads : -heads] = 4
    x[count:] = torch.nan
    recurrence = torch.randn(8, heads, key_size, value_size, device=target.device) * 0.3
    history = target.random(8, heads, 3, 2 * key_size + value_size)
    copies = history[..., : 2 * key_size].unflatten(1, (key_heads, -1))
    copies[:] = copies[:, :, :1].clone()
    for tensor in (recurrence, history):
        tensor[[2, 4, 5, 6]] = torch.nan
    rates, step_bias = torch.logspace(-3, 0, heads).to(target.device), torch.randn(heads).to(target.device)
    taps, gain = target.random(4, channels, scale=0.5), 1 + target.random(value_size, scale=0.2)

    def rule(convert):
        return DeltaRule(key_heads, *map(convert, (taps, rates, step_bias)), Norm(convert(gain), 1e-6))

    def wide(tensor):
        return tensor.to("cpu", torch.float64)

    expected_states = wide(recurrence), wide(history)
    expected = define(wide(x[:count]), *expected_states, spans, rule(wide))
    plan = kernels.plan_states(target.ints(kernels.pack_states(counts, np.array(states), len(x))), len(spans))
    assert len(kernels.pack_states(counts, np.array(states), len(x))) <= kernels.packed_states_limit(len(x))
    out = kernels.gated_delta(x, recurrence, history, plan, rule(lambda tensor: tensor))
    # In 16 bits, a chunk's values are rounded in each of three kernels, and one token may be unlucky in all.
    errors, tolerance = (wide(out[:count]) - expected).norm(dim=1), TOLERANCE[target.dtype]
    chunked = kernels not in (reference, cpu) and len(x) > 16 and target.dtype.itemsize == 2
    assert (errors <= (3 if chunked else 1) * tolerance * expected.norm(dim=1)).all()
    assert errors.norm() <= tolerance * expected.norm()
    torch.testing.assert_close(wide(history), expected_states[1], atol=0, rtol=0, equal_nan=True)
    for found, state in zip(wide(recurrence), expected_states[0], strict=True):
        assert found.isnan().equal(state.isnan())
        assert (found - state).nan_to_num().norm() <= TOLERANCE[target.dtype] * state.nan_to_num().norm()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("shape", [ODD, PUBLISHED])
def test_in_triton(gpu, target, shape, step):
    compare(gpu, target, shape, STEPS[step], padding=0 if step == "one decode" else 3)


@pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="Triton is not in interpreter mode")
def test_the_inverse_does_not_explode_when_all_keys_are_alike(gpu, monkeypatch):
    module = sys.modules["slotline.server.kernels.gpu.gated_delta"]
    blocks = module.choose_blocks(itemsize=2)  # for its long chunks
    monkeypatch.setattr(module, "choose_blocks", lambda itemsize: blocks)
    compare(gpu, Target("cpu", torch.float32), ODD, [(100, -1, 2)], alike=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernels", [reference, cpu], ids=["reference", "C"])
@pytest.mark.parametrize("shape", [ODD, PUBLISHED])
@pytest.mark.parametrize("step", ["mixed", "drafts"])
def test_on_a_cpu(kernels, shape, dtype, step):
    compare(kernels, Target("cpu", dtype), shape, STEPS[step])
