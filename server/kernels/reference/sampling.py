"""Sampling in torch. It draws the same noise as the Triton kernels, and finds its thresholds by sorting."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..interface import GENERATED, IN_PROMPT, IS_STOP, LARGEST_SCORE, SAMPLING_PARAMS, RowState

Params = NDArray[np.void]
Words = NDArray[np.uint32]


def sample(logits: Tensor, params: Tensor, rows: RowState) -> Tensor:
    fields = params.numpy().view(SAMPLING_PARAMS)[:, 0]
    row = params[:, 0]
    scores = logits.to(torch.float32, copy=True)
    if (penalized := np.flatnonzero(fields["penalized"])).size:
        scores[penalized] = _penalize(
            scores[penalized], fields[penalized], rows.history[row[penalized]], rows.bias[row[penalized]]
        )
    if (masked := np.flatnonzero(fields["masked"])).size:
        bits = np.unpackbits(rows.masks[row[masked]].numpy().view(np.uint8), axis=1, bitorder="little")
        scores[masked] = scores[masked].masked_fill(
            torch.from_numpy(bits[:, : scores.shape[1]] == 0), -torch.inf
        )
    if (warm := np.flatnonzero(fields["temperature"])).size:
        scores[warm] = _truncate(scores[warm], fields[warm]) + _gumbel(fields[warm], scores.shape[1])

    tokens = scores.numpy().argmax(-1).astype(np.int32)  # a NaN counts as the best
    usable = np.isfinite(scores.numpy()[np.arange(len(tokens)), tokens])
    tokens *= usable
    rows.last_tokens.numpy()[fields["row"]] = tokens
    rows.history.numpy()[fields["row"][penalized], tokens[penalized]] += GENERATED
    return torch.from_numpy(np.where(usable, tokens, -1))


def _column(fields: Params, name: str) -> Tensor:
    return torch.from_numpy(fields[name].copy())[:, None]


def _penalize(scores: Tensor, fields: Params, history: Tensor, bias: Tensor) -> Tensor:
    """Applies the bias and the penalties, and hides the stop ids of rows that may not end yet."""
    times = history // GENERATED
    scores = scores + bias
    penalty = _column(fields, "repetition_penalty")
    seen = (times > 0) | (history & IN_PROMPT != 0)
    scores = torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores = scores.clamp(-LARGEST_SCORE, LARGEST_SCORE)
    scores -= (times > 0) * _column(fields, "presence_penalty") + times * _column(fields, "frequency_penalty")
    hidden = (history & IS_STOP != 0) & (_column(fields, "hide_stops") != 0)
    return scores.clamp(-LARGEST_SCORE, LARGEST_SCORE).masked_fill(hidden, -torch.inf)


def _truncate(scores: Tensor, fields: Params) -> Tensor:
    """Returns (score - best) / temperature, or -inf for the tokens that top-k, top-p or min-p removes."""
    scores = (scores - scores.amax(-1, keepdim=True)) / _column(fields, "temperature")
    cut = _column(fields, "min_p").log()
    if fields["top_k"].any() or (fields["top_p"] < 1).any():
        ranked = torch.from_numpy(np.sort(scores.numpy())).flip(-1)  # numpy sorts several times faster
        top_k, top_p = _column(fields, "top_k").long(), _column(fields, "top_p")
        kth = ranked.gather(1, (top_k - 1) % ranked.shape[1])  # the last one where top-k is off
        mass = (ranked.exp() * (ranked >= kth)).cumsum(-1)
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp(max=ranked.shape[1] - 1)
        cut = cut.maximum(torch.where(top_p < 1, ranked.gather(1, last), kth))
    return scores.masked_fill(scores < cut, -torch.inf)


def _mix(x: Words) -> Words:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


def _gumbel(fields: Params, vocab_size: int) -> Tensor:
    first = _mix(fields["seed_low"] ^ _mix(fields["position"].astype(np.uint32) + np.uint32(1)))
    second = _mix(fields["seed_high"] + first)
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) ^ first[:, None]) + second[:, None])
    uniform = (torch.from_numpy((bits >> 9).astype(np.float32)) + 0.5) / 2**23  # strictly inside (0, 1)
    return -(-uniform.log()).log()
