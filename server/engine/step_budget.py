"""How many prompt tokens a step may compute. A step is one `begin`, any number of `take`, and a `record`."""

import math

from .step import Sequence

STEP_SECONDS = 0.15
_FIRST_WORK = 64.0
# A step reads every weight, whatever its size. Below this much, prompts would crawl and steps be no shorter.
_LEAST_PROMPT_WORK = 24.0
_LEAST_CHUNK = 8  # tokens: a step's first chunk has as many, however long its context
_READING = 8  # fetching a span's keys costs as much as this many more queries
_GROWTH = 0.5  # the share of a gain that is believed at once


class StepBudget:
    """Counts tokens."""

    left = 0  # the most tokens that can still join the step

    def begin(self, size: int, decodes: list[Sequence]) -> None:
        """Starts a step of at most `size` tokens. A decode is never left out of it."""
        self.left = size - len(decodes)

    def take(self, start: int, wanted: int) -> int:
        """How many of a prompt's tokens from position `start` join the step: all, or all that is `left`."""
        tokens = min(wanted, self.left)
        self.left -= tokens
        return tokens

    def record(self, seconds: float) -> None:
        """Takes how long the step ran."""


class TimedBudget(StepBudget):
    """Also keeps a CPU's steps near STEP_SECONDS, because aborts and streams wait for the current one.

    Work is counted in tokens without context. The work that a step may take follows the time that steps took.
    """

    def __init__(self, hidden_size: int) -> None:
        # A layer has about 12 * hidden^2 weights, and a key takes 2 * hidden products at half their speed.
        self._keys_per_token = 3 * hidden_size
        self._allowed = _FIRST_WORK
        self._decode_work = self._prompt_work = 0.0

    def begin(self, size: int, decodes: list[Sequence]) -> None:
        super().begin(size, decodes)
        self._decode_work = sum(self._work(1, len(sequence.slots)) for sequence in decodes)
        self._prompt_work = 0.0

    def take(self, start: int, wanted: int) -> int:
        room = max(self._allowed - self._decode_work, _LEAST_PROMPT_WORK) - self._prompt_work
        fitting = (room - self._work(0, start)) / (1 + start / self._keys_per_token)
        self.left = min(self.left, max(math.ceil(fitting), 1 if self._prompt_work else _LEAST_CHUNK))
        tokens = super().take(start, wanted)
        self._prompt_work += self._work(tokens, start + tokens)
        return tokens

    def record(self, seconds: float) -> None:
        if not self._prompt_work or seconds <= 0:
            return
        fitting = (self._decode_work + self._prompt_work) * STEP_SECONDS / seconds
        if seconds > STEP_SECONDS:
            # A single stall, such as a laptop's sleep, costs only a few short steps.
            self._allowed = max(min(self._allowed, fitting), self._allowed / 4, _LEAST_PROMPT_WORK)
        elif fitting > self._allowed:  # if not, the step was small, and its time went to reading weights
            self._allowed += _GROWTH * (fitting - self._allowed)

    def _work(self, tokens: int, keys: int) -> float:
        return tokens + (tokens + _READING) * keys / self._keys_per_token
