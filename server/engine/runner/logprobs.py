"""Logprobs: computed on the device, a bounded piece at a time, and read after the step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..request import Request, Score
from .transfer import download, upload

PIECE = 256  # positions whose float32 logprobs exist at once


def working_bytes(vocab_size: int) -> int:
    """A piece's logits, their float32 copy and their logprobs."""
    return 3 * 4 * PIECE * vocab_size


@dataclass(frozen=True)
class PendingScores:
    """For n positions. The ids are each one's own token, its likeliest, then those that its request names."""

    requests: list[Request]
    ids: Tensor  # [n, 1 + top + named]
    logprobs: Tensor
    top: int


def score(logits: Tensor, targets: Tensor, requests: list[Request]) -> PendingScores:
    """logits is [n, V] and targets is [n]. A target of -1 belongs to a request that is about to fail."""
    logprobs = logits.float().log_softmax(-1)
    top = min(max(request.top_logprobs for request in requests), logprobs.shape[1])
    columns = [targets.clamp(min=0).long()[:, None], logprobs.topk(top).indices]
    if most := max(len(request.logprob_token_ids) for request in requests):
        named = [(*request.logprob_token_ids, *[0] * most)[:most] for request in requests]
        columns.append(upload(np.array(named), logits.device))
    ids = torch.cat(columns, dim=1)
    return PendingScores(requests, download(ids), download(logprobs.gather(1, ids)), top)


def read(pieces: list[PendingScores]) -> list[Score]:
    scores = []
    for piece in pieces:
        for request, ids, values in zip(
            piece.requests, piece.ids.tolist(), piece.logprobs.tolist(), strict=True
        ):
            pairs = list(zip(ids[1:], values[1:], strict=True))
            top = pairs[: min(request.top_logprobs, piece.top)]
            if named := pairs[piece.top :][: len(request.logprob_token_ids)]:
                top = sorted(dict(top + named).items(), key=lambda pair: -pair[1])
            scores.append(Score(values[0], top))
    return scores
