"""Logprobs: computed on the device, a bounded piece at a time, and read after the step."""

from dataclasses import dataclass

from torch import Tensor

from ..request import Score
from .transfer import download

PIECE = 256  # positions whose float32 logprobs exist at once


def working_bytes(vocab_size: int) -> int:
    """A piece's logits, their float32 copy and their logprobs."""
    return 3 * 4 * PIECE * vocab_size


@dataclass(frozen=True)
class PendingScores:
    logprobs: Tensor  # [n]
    top_ids: Tensor  # [n, top]
    top_logprobs: Tensor  # [n, top]


def score(logits: Tensor, targets: Tensor, top: int) -> PendingScores:
    """logits is [n, V] and targets is [n]. A target of -1 belongs to a request that is about to fail."""
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs.gather(1, targets.clamp(min=0).long()[:, None])[:, 0]
    best = logprobs.topk(min(top, logprobs.shape[1]))
    return PendingScores(download(chosen), download(best.indices), download(best.values))


def read(pieces: list[PendingScores], tops: list[int]) -> list[Score]:
    """`tops` says how many of the likeliest tokens each position keeps."""
    positions = [
        position
        for p in pieces
        for position in zip(p.logprobs.tolist(), p.top_ids.tolist(), p.top_logprobs.tolist(), strict=True)
    ]
    return [
        Score(logprob, list(zip(ids[:top], values[:top], strict=True)))
        for (logprob, ids, values), top in zip(positions, tops, strict=True)
    ]
