"""What the scheduler and the runner say to each other."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from ..cache.prefix_tree import Node
from ..request import Request, Score


@dataclass(eq=False, slots=True)
class Sequence:
    """The scheduler's state for one live request."""

    request: Request
    arrival: int
    tokens: array[int]  # the prompt, and the output that has been read back
    prompt_length: int  # with an encoder-decoder's start token
    encoded: int  # how many leading tokens belong to an encoder; 0 without one
    known: int  # len(tokens), plus sampled tokens that are still on the device
    limit: int  # the value of `known` at which it ends
    node: Node  # the tree owns slots[: node.depth]; the rest are private
    slots: array[int] = field(default_factory=lambda: array("i"))  # one for each token computed or scheduled
    row: int = -1  # -1 unless it is running
    decoding: bool = False  # its next input is the token in its row
    scored: int = 0  # prompt positions whose logits have been scheduled for scoring

    @property
    def rank(self) -> tuple[int, int]:
        """The lowest starts first, and the highest is preempted first."""
        return -self.request.priority, self.arrival


class Chunk(NamedTuple):
    """Positions start to end - 1 of a sequence."""

    sequence: Sequence
    start: int
    end: int


@dataclass(eq=False)
class Step:
    """One forward pass. Its sequences' rows and slots are valid only until it has been launched."""

    decodes: list[Sequence]  # one token each, at its last slot
    chunks: list[Chunk] = field(default_factory=list)
    completed: list[Sequence] = field(default_factory=list)  # of the chunks: these sample, as decodes do
    scored: list[Chunk] = field(default_factory=list)  # the parts of chunks that owe prompt logprobs
    admitted: list[Chunk] = field(default_factory=list)  # the cached prefix of each newcomer to a row


@dataclass
class StepResult:
    tokens: dict[Sequence, int]  # -1 where the logits allowed none
    scores: dict[Sequence, Score] = field(default_factory=dict)
    prompt_scores: dict[Sequence, list[Score]] = field(default_factory=dict)
