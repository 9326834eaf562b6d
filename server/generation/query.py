"""What a caller asks for, not yet validated. The contract in proto/ gives each field's meaning.

None means unset. Sequences and mappings may be views of a huge message: check their length before
copying them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..text.constraints.kinds import Constraint
from ..text.conversation import Chat

# Carries a request's id in both directions, on gRPC and on HTTP, where a proxy can route by it.
ID_HEADER = "slotline-request-id"


@dataclass(slots=True)
class Text:
    text: str
    add_special_tokens: bool = True


@dataclass(slots=True)
class Tokens:
    ids: Sequence[int]


@dataclass(slots=True)
class SamplingChoices:
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)


# The values that a caller or a checkpoint may give each of those fields, as a test and in words.
SAMPLING_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: 0 <= value < math.inf, "finite, and 0 or more"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (lambda value: value >= 0, "0 or more"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: 0 < value < math.inf, "finite, and above 0"),
    "presence_penalty": (math.isfinite, "finite"),
    "frequency_penalty": (math.isfinite, "finite"),
}


@dataclass(slots=True)
class Query:
    input: Text | Chat | Tokens
    request_id: str = ""
    model: str = ""
    max_new_tokens: int | None = None
    lower_to_fit: bool = False  # a limit beyond the room in the context is lowered, and not refused
    keep_last_prompt_tokens: int | None = None
    priority: int = 0
    cache_salt: str = ""
    sampling: SamplingChoices = field(default_factory=SamplingChoices)
    constraint: Constraint | None = None

    stop_strings: Sequence[str] = ()
    stop_ids: Sequence[int] = ()
    min_new_tokens: int = 0
    ignore_eos: bool = False

    logprobs: bool = False
    top_logprobs: int = 0
    logprob_token_ids: Sequence[int] = ()
    prompt_logprobs: bool = False
    prompt_logprobs_start: int = 0
    keep_special_tokens: bool = False

    @property
    def chat(self) -> Chat | None:
        return self.input if isinstance(self.input, Chat) else None
