"""How many tokens a step may compute.

A step of decodes only waits for the weights to arrive, so a small piece of a prompt joins it almost for free.
A long step stalls every stream, and leaves nothing to join the steps that follow. So while streams are
decoding, prompts are spread over a few steps.
"""

from bisect import bisect_left

from .step import Sequence

# Tokens: about where a GPU's products stop waiting for the weights. An expert multiplies only a few of them.
_SHORTEST, _SHORTEST_WITH_EXPERTS = 256, 1024
_LONGEST_SHARE = 3 / 8  # of the limit: the most that prompts take while streams are decoding
_SPREAD = 4  # steps
_RECENT_PROMPTS = 4


def padded_sizes(largest: int) -> list[int]:
    """A GPU pads a step to one of these. Its products work in tiles of 128 tokens anyway."""
    sizes = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, *range(256, 2048, 128), *range(2048, largest, 256)]
    return [size for size in sizes if size < largest] + [largest]


class StepSizes:
    def __init__(self, limit: int, experts: bool) -> None:
        self._limit = limit
        self._sizes = padded_sizes(limit)
        self._shortest = _SHORTEST_WITH_EXPERTS if experts else _SHORTEST
        self._uncached = 1.0  # the share of recent prompts' tokens that had to be computed

    def record(self, admitted: Sequence) -> None:
        self._uncached += (1 - admitted.computed / admitted.known - self._uncached) / _RECENT_PROMPTS

    def choose(self, decodes: int, started: list[Sequence], waiting_tokens: int, least_chunk: int) -> int:
        """What has been computed of a prompt still counts, so that its pieces do not get ever smaller."""
        begun = sum(s.known - min(s.matched, s.computed) for s in started)
        tokens = begun + waiting_tokens
        if decodes:
            backlog = begun + waiting_tokens * self._uncached
            tokens = int(min(backlog / _SPREAD, _LONGEST_SHARE * self._limit))
        wanted = max(self._shortest, decodes + max(decodes, tokens, least_chunk))
        return self._sizes[bisect_left(self._sizes, min(self._limit, wanted))]
