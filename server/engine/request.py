"""What crosses between the event loop and the scheduler thread: requests go down, reports come up."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol, Self

from ..models.memory import Adapter, Picture


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen. The defaults are neutral, and greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0  # 64 bits, unsigned
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Constraint(Protocol):
    """Says which tokens may come next. Once its request is submitted, only the scheduler thread uses it."""

    @property
    def mask(self) -> bytes:
        """Token i is allowed if bit i % 8 of byte i // 8 is set. The length is 4 * ceil(vocab_size / 32)."""

    def advance(self, token: int) -> None:
        """Takes a generated token. Raising here, or in `mask`, fails this request alone.

        All of a step's constraints advance before any mask is read, so masks can be computed together.
        """

    def copy(self) -> Self:
        """One that advances by itself, as through a draft."""


@dataclass(frozen=True, eq=False)
class Request:
    """A validated request. It hashes by identity, because callers' ids get reused.

    The engine trusts that the prompt has 1 to `max_prompt_tokens` tokens, that prompt + `max_new_tokens`
    fits the context, that every id is in the vocabulary and that every float is finite and in range.
    """

    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()  # every id that ends it, EOS included
    min_new_tokens: int = 0  # stop_ids are masked until this many tokens are out
    logprobs: bool = False
    prompt_logprobs: bool = False
    prompt_logprobs_start: int = 1  # the first token that is scored
    top_logprobs: int = 0
    logprob_token_ids: tuple[int, ...] = ()
    priority: int = 0
    caller: Hashable = None  # callers of one priority take turns
    max_running: int | None = None  # it starts only while its caller has fewer rows than this
    cache_salt: str = ""
    constraint: Constraint | None = None
    adapter: Adapter | None = None
    pictures: tuple[tuple[int, Picture], ...] = ()  # in order, each with the place of its first token

    @property
    def score_size(self) -> int:
        """The most logprobs in one of its scores."""
        return 1 + self.top_logprobs + len(self.logprob_token_ids)


class Score(NamedTuple):
    """The model's own logprob of one token, and the likeliest (id, logprob) pairs at its position."""

    logprob: float
    top: list[tuple[int, float]]


class Accepted(NamedTuple):
    """The start of a draft that proved right."""

    drafted: int
    tokens: list[int]
    scores: list[Score]  # of those, if it asked


class Outcome(Enum):
    STOP_ID = auto()  # its last token is one of stop_ids
    LENGTH = auto()
    ABORTED = auto()
    FAILED = auto()


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    freed_slots: int  # those that no other live request shared
    error: str = ""  # why it FAILED


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    total_slots: int
    free_slots: int  # held by no live request
    cached_slots: int  # those free slots that hold a reusable prefix


@dataclass
class Report:
    """What happened since the last report, to be read in the order of the fields.

    Every submitted request is in `endings` exactly once, after its slots are free, and in no later report.
    A report has at most one step's tokens.
    """

    preempted: list[Request] = field(default_factory=list)
    # Given a row, first or after a preemption: how many of its tokens came from the prefix cache.
    admitted: dict[Request, int] = field(default_factory=dict)
    # The next few prompt tokens' scores. A request's first belongs to its `prompt_logprobs_start`.
    prompt_scores: dict[Request, list[Score]] = field(default_factory=dict)
    accepted: dict[Request, Accepted] = field(default_factory=dict)
    tokens: dict[Request, int] = field(default_factory=dict)
    scores: dict[Request, Score] = field(default_factory=dict)  # of `tokens`, for those that asked
    vectors: dict[Request, bytes] = field(default_factory=dict)  # in float32, from a model that pools
    endings: dict[Request, Ending] = field(default_factory=dict)
    load: Load = Load(0, 0, 0, 0, 0)  # after all of the above
    fatal: str = ""  # if set, the engine has stopped for this reason and reports nothing more
