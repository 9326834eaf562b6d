"""The gated delta rule in torch, a chunk at a time. kernels/gpu/gated_delta.py derives the chunked form."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import L2_EPS, DeltaRule, Ints
from .layers import normalize

_CHUNK = 64


def pack_states(counts: Ints, states: Ints, size: int) -> Ints:
    spans = np.column_stack((counts.cumsum() - counts, counts, *states))
    return np.concatenate(([len(spans)], spans.ravel()), dtype=np.int32)


def packed_states_limit(size: int) -> int:
    return 1 + 4 * size


def plan_states(packed: Tensor, rows: int) -> Tensor:
    """[spans, 4]: first token, tokens, the state to read and the one to write."""
    return packed[1 : 1 + 4 * int(packed[0])].view(-1, 4)


def gated_delta(x: Tensor, recurrence: Tensor, history: Tensor, plan: Tensor, rule: DeltaRule) -> Tensor:
    _, heads, key_size, value_size = recurrence.shape
    keys, values = rule.key_heads * key_size, heads * value_size

    def by_head(channels: Tensor) -> Tensor:
        """From [n, channels] to [H, n, 2 Dk + Dv]."""
        q, k, v = channels.split([keys, keys, values], dim=1)
        q, k = (
            part.unflatten(1, (-1, key_size)).repeat_interleave(heads // rule.key_heads, 1) for part in (q, k)
        )
        return torch.cat((q, k, v.unflatten(1, (heads, -1))), dim=2).transpose(0, 1)

    channels, z, b, a = x.split([2 * keys + values, values, heads, heads], dim=1)
    taps, out = by_head(rule.taps).float(), x.new_zeros(len(x), heads, value_size, dtype=torch.float32)
    betas, log_decays = b.float().sigmoid().T, (-rule.rates * F.softplus(a.float() + rule.step_bias)).T
    for first, count, read, write in plan.tolist():
        before = history[read] if read >= 0 else torch.zeros_like(history[0])
        state = recurrence[read] if read >= 0 else torch.zeros_like(recurrence[0])
        inputs = torch.cat((before, by_head(channels[first : first + count])), dim=1)
        mixed = torch.zeros(heads, count, inputs.shape[2])
        for tap in range(len(rule.taps)):
            mixed.addcmul_(inputs[:, tap : tap + count], taps[:, tap, None])
        q, k, v = F.silu(mixed).split([key_size, key_size, value_size], dim=2)
        q, k = _unit(q) * key_size**-0.5, _unit(k)
        for start in range(0, count, _CHUNK):
            own, tokens = (
                slice(start, start + _CHUNK),
                slice(first + start, first + min(count, start + _CHUNK)),
            )
            y, state = _chunk(q[:, own], k[:, own], v[:, own], betas[:, tokens], log_decays[:, tokens], state)
            out[tokens] = y.transpose(0, 1)
        recurrence[write], history[write] = state, inputs[:, count:]
    return (normalize(out, rule.norm).flatten(1) * F.silu(z.float())).to(x.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()


def _chunk(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """q and k are [H, n, Dk], v is [H, n, Dv], and the gates are [H, n]. Also returns the new state."""
    so_far, beta = log_decay.cumsum(1)[..., None], beta[..., None]
    between = (so_far - so_far.mT).tril_().exp_().tril_()
    errors = beta * (v - (k * so_far.exp()) @ state)
    corrections = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), errors, upper=False, unitriangular=True
    )
    y = (q * so_far.exp()) @ state + (between * (q @ k.mT)) @ corrections
    last = so_far[:, -1:]
    return y, torch.baddbmm(state * last.exp(), (k * (last - so_far).exp()).mT, corrections)
