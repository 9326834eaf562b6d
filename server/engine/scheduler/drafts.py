"""Speculation: a decode also computes a few guessed tokens, and keeps those that sampling then confirms.

Sampling is a pure function of logits, seed and position, so a draft changes no token. It pays only while a
step is bound by reading the weights, which is while it has few tokens.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from typing import Protocol

import numpy as np

from ..cache.cache import Cache
from ..request import Report, Request
from .step import Sequence, Step, StepResult

_SHORTEST_MATCH, _LONGEST_MATCH = 3, 12  # tokens
_MOST_MISSES = 8


class Drafter(Protocol):
    """Its sequences are decodes of the step that is being planned. Their last token may be in flight."""

    def needs_results(self, decodes: list[Sequence]) -> bool:
        """Whether this step must be committed, so that it can draft for any of them in the next."""

    def offer(self, sequence: Sequence, most: int) -> int:
        """How many tokens it would guess."""

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Exactly so many for each. Their slots are reserved."""


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    draft_tokens: int  # for one request in one step
    step_tokens: int  # the largest step that has drafts

    def plan(self, step: Step, cache: Cache) -> None:
        room = self.step_tokens - len(step.decodes)
        if step.chunks or not step.decodes or room <= 0:
            return
        share, lengths = min(self.draft_tokens, max(1, room // len(step.decodes))), {}
        for sequence in step.decodes:
            most = min(max(1, share >> sequence.misses), room, sequence.limit - sequence.known)
            if most and (length := cache.reserve_draft(sequence, self.drafter.offer(sequence, most))):
                lengths[sequence] = length
                room -= length
        step.drafts = self.drafter.draft(lengths) if lengths else {}
        step.serial = bool(lengths) or self.drafter.needs_results(step.decodes)


def accept_drafts(result: StepResult, live: Mapping[Request, Sequence], cache: Cache, report: Report) -> None:
    """Afterwards, each sequence is as if it had decoded its accepted tokens one by one."""
    for sequence, accepted in result.accepted.items():
        if live.get(sequence.request) is sequence:
            cache.drop_draft(sequence, accepted.drafted - len(accepted.tokens))
            sequence.tokens.extend(accepted.tokens)
            sequence.known += len(accepted.tokens)
            sequence.misses = 0 if accepted.tokens else min(sequence.misses + 1, _MOST_MISSES)
            report.accepted[sequence.request] = accepted


class NgramDrafter:
    """Guesses that the text goes on as it did where its last tokens came before."""

    def __init__(self) -> None:
        self._offered: dict[Sequence, list[int]] = {}

    def needs_results(self, decodes: list[Sequence]) -> bool:
        return False

    def offer(self, sequence: Sequence, most: int) -> int:
        if guess := _continuation(sequence, most):
            self._offered[sequence] = guess
        return len(guess)

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        offered, self._offered = self._offered, {}
        return {sequence: offered[sequence][:length] for sequence, length in lengths.items()}


def _continuation(sequence: Sequence, most: int) -> list[int]:
    """That of the longest match. After misses, it asks for a longer one."""
    tokens = sequence.tokens
    end, matched = _longest_match(tokens)
    if matched < _SHORTEST_MATCH + sequence.misses:
        return []
    in_flight = sequence.known - 1 - len(tokens)
    count = in_flight + min(most, matched - 1)
    # A match that runs into the end is a repetition, which goes on repeating.
    guess = islice(cycle(tokens[end + 1 : end + 1 + count]), in_flight, count)
    return list(takewhile(lambda token: token >= 0, guess))  # up to a picture


def _longest_match(text: "array[int]") -> tuple[int, int]:
    """Where the text's last tokens ended before, and how many they are. The latest wins among equals."""
    tokens, matched = np.frombuffer(text, np.int32), 1
    ends = (tokens[:-1] == text[-1]).nonzero()[0]
    if not len(ends):
        return 0, 0
    latest = int(ends[-1])
    if text[max(0, latest + 1 - _LONGEST_MATCH) : latest + 1] == text[-_LONGEST_MATCH:]:  # as in a quotation
        return latest, _LONGEST_MATCH
    while matched < min(_LONGEST_MATCH, len(tokens)):
        reaching = ends[ends >= matched]
        if not len(longer := reaching[tokens[reaching - matched] == text[-1 - matched]]):
            break
        ends, matched = longer, matched + 1
    return int(ends[-1]), matched
