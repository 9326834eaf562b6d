"""What the scheduler and the runner say to each other."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from ...models.memory import Memory
from ..cache.allocation import Allocation
from ..cache.pictures import picture_keys
from ..request import Accepted, Request, Score


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence(Allocation):
    """The scheduler's state for one live request."""

    request: Request
    arrival: int
    limit: int  # the value of `known` at which it ends
    saved_positions: int = 0  # by all of its pictures
    row: int = -1  # -1 unless it is running
    decoding: bool = False  # its next input is the token in its row
    scored: int = 0  # prompt positions whose logits have been scheduled for their logprobs, or skipped
    passed_by: int = 0  # tokens of the small requests that have started while it waited for memory
    misses: int = 0  # its latest drafts of which no token was accepted

    @classmethod
    def of(cls, request: Request, arrival: int, memory: Memory) -> Sequence:
        tokens, encoded = array("i", request.prompt), 0
        for start, picture in request.pictures:
            tokens[start : start + picture.tokens] = picture_keys(picture)
        if memory.start_token is not None:
            encoded = len(tokens)
            tokens.append(memory.start_token)
        return cls(
            request=request,
            arrival=arrival,
            tokens=tokens,
            prompt_length=len(tokens),
            encoded=encoded,
            known=len(tokens),
            # A request that only scores its prompt also samples a token, which is dropped.
            limit=len(tokens) + max(1, request.max_new_tokens),
            scored=request.prompt_logprobs_start - 1,
            adapter=request.adapter,
            pictures=request.pictures,
            saved_positions=sum(picture.saved_positions for _, picture in request.pictures),
            salt=request.cache_salt,
        )

    def anew(self, memory: Memory) -> Sequence:
        """A copy that will compute everything by itself. Results in flight belong to the original."""
        copy = Sequence.of(self.request, self.arrival, memory)
        copy.tokens, copy.known, copy.scored = self.tokens, len(self.tokens), self.scored
        copy.trusts_cache = False
        return copy

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache. The others' logits are needed."""
        owes_scores = self.request.prompt_logprobs and self.scored < self.prompt_length - 1
        return self.scored if owes_scores else self.known - 1


def advance_constraints(sequences: list[Sequence], result: StepResult) -> dict[Sequence, str]:
    """Gives each constraint its new tokens, and then asks for the masks. Returns why any have failed."""
    constraints = {s: s.request.constraint for s in sequences if s.request.constraint is not None}
    errors: dict[Sequence, str] = {}
    for sequence, constraint in constraints.items():
        try:
            for token in result.accepted[sequence].tokens if sequence in result.accepted else ():
                constraint.advance(token)
            constraint.advance(sequence.tokens[-1])
        except Exception as error:
            errors[sequence] = str(error)
    for sequence, constraint in constraints.items():
        try:
            _ = constraint.mask
        except Exception as error:
            errors.setdefault(sequence, str(error))
    return errors


class Chunk(NamedTuple):
    """Positions start to end - 1 of a sequence."""

    sequence: Sequence
    start: int
    end: int


@dataclass(eq=False)
class Step:
    """One forward pass. Its sequences' rows and slots are valid only until it has been launched."""

    decodes: list[Sequence]  # one token each, which only its draft may follow
    chunks: list[Chunk] = field(default_factory=list)
    completed: list[Sequence] = field(default_factory=list)  # of the chunks: these sample, as decodes do
    scored: list[Chunk] = field(default_factory=list)  # the parts of chunks that owe prompt logprobs
    admitted: list[Chunk] = field(default_factory=list)  # the cached prefix of each newcomer to a row
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)  # of decodes, in a step with no chunk
    serial: bool = False  # it is committed before the next is planned


@dataclass
class StepResult:
    tokens: dict[Sequence, int]  # -1 where the logits allowed none
    scores: dict[Sequence, Score] = field(default_factory=dict)
    prompt_scores: dict[Sequence, list[Score]] = field(default_factory=dict)
    accepted: dict[Sequence, Accepted] = field(default_factory=dict)  # of the drafts; `tokens` follow these
    vectors: dict[Sequence, bytes] = field(default_factory=dict)  # of a model that pools, whose tokens are 0
