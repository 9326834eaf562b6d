"""What a caller gets back. A call's deltas, joined, are its whole answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..text.conversation import ToolCall


class FinishReason(Enum):
    EOS = auto()
    STOP = auto()
    LENGTH = auto()
    ABORTED = auto()
    TOOL_CALLS = auto()


@dataclass(slots=True)
class TokenLogprob:
    token_id: int
    utf8: bytes
    logprob: float
    top: Sequence["TokenLogprob"] = ()

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    reasoning_tokens: int = 0  # part of generated_tokens
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


@dataclass(slots=True)
class Timing:
    """Seconds since the request arrived. None: it has not got that far."""

    queued: float | None = None
    first_token: float | None = None
    total: float | None = None


@dataclass(slots=True)
class Finish:
    reason: FinishReason
    stop_string: str
    usage: Usage
    timing: Timing
    seed: int | None  # None if decoding was greedy
    broke_constraint: bool = False  # a stop cut the answer before its constraint was met

    @property
    def whole(self) -> bool:
        return self.reason not in (FinishReason.LENGTH, FinishReason.ABORTED) and not self.broke_constraint


@dataclass(slots=True)
class Delta:
    text: str = ""
    token_ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprob] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()
    finish: Finish | None = None  # set in the last delta
    tool_calls: Sequence[ToolCall] = ()  # each whole, and once
    reasoning: str = ""  # it comes before this delta's text and calls
