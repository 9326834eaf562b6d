"""Follows one answer through its grammar, and says which tokens may come next."""

import copy
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import llguidance
import numpy as np
from llguidance.numpy import fill_next_token_bitmask_par

from ...errors import CallError, invalid, quote
from .enforced import Enforced

# llguidance's own limits on the work for a grammar and for a token apply.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class Vocabulary:
    """The model's tokens, in the shape that llguidance reads."""

    tokens: list[bytes]  # a special token's name; empty for an id that can never be generated
    special_token_ids: list[int]
    eos_ids: list[int]
    bos_token_id = None

    @property
    def eos_token_id(self) -> int:
        return self.eos_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only to force tokens, which every grammar turns off."""
        return []

    def index(self) -> llguidance.LLTokenizer:
        """This holds the GIL throughout: about half a second for 128,000 tokens."""
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=self.eos_ids)


class Matcher:
    """The engine's `Constraint`. Making one compiles its grammar, which is slow but releases the GIL."""

    error: CallError | None = None  # why it could not go on

    def __init__(
        self, index: llguidance.LLTokenizer, grammar: str, field: str, stop_ids: Collection[int] = ()
    ) -> None:
        self._matcher = llguidance.LLMatcher(index, grammar, log_level=0, limits=_LIMITS)
        self.schemas: Mapping[str, Enforced] = {}  # those that say more than the grammar does
        self._index = index
        self._field = field
        self._consumed = 0
        self._size = 4 * -(-index.vocab_size // 32)
        self._eos_byte, self._eos_bit = divmod(index.eos_token, 8)
        self._stop_bits = sum(1 << token for token in set(stop_ids))
        self._set_mask(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            raise self._explain("cannot be enforced")

    def copy(self) -> "Matcher":
        """One that goes on by itself from here: for a draft, or for another answer."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._consumed += 1
        _advanced.matchers[self] = None

    @property
    def mask(self) -> bytes:
        """The first to be read computes the masks of all the matchers that this thread has advanced."""
        if self in _advanced.matchers:
            matchers, _advanced.matchers = list(_advanced.matchers), {}
            for matcher, mask in zip(matchers, _compute_masks(matchers), strict=True):
                matcher._set_mask(mask)
        # A matcher that has failed allows EOS, which would pass a broken answer off as a whole one.
        if self._matcher.is_error():
            self.error = self._explain("could not be followed to the end of the answer")
            # The cause may quote the caller, so it is not logged.
            raise RuntimeError("the constraint failed")
        return self._mask

    def could_end(self, ids: Sequence[int], rest: str) -> bool:
        """Whether the answer's first `ids`, and then `rest`, are whole. Ask once, after it has ended."""
        matcher = self._matcher
        tokens = [*ids[self._consumed :], *self._index.greedy_tokenize(rest)]
        rewound = matcher.rollback(max(0, self._consumed - len(ids)))
        return rewound and matcher.consume_tokens(tokens) and matcher.is_accepting()

    def _set_mask(self, mask: bytes) -> None:
        mask = mask[: self._size]
        if self._stop_bits and mask[self._eos_byte] >> self._eos_bit & 1:  # They may go wherever EOS may.
            mask = (int.from_bytes(mask, "little") | self._stop_bits).to_bytes(self._size, "little")
        self._mask = mask

    def _explain(self, problem: str) -> CallError:
        error = self._matcher.get_error()
        if error.startswith("NoExtension"):
            cause = "no text that this model can write satisfies it"
        elif "TooComplex" in self._matcher.stop_reason() or "fuel" in error:
            cause = "it is too complex; simplify it"
        elif reason := re.search(r"^error: (.*)", error, re.MULTILINE):  # after a copy of the whole regex
            cause = quote(reason[1], limit=200)
        else:
            cause = quote(error.partition("\n")[0], limit=200)
        return invalid(self._field, f"{problem}: {cause}")


class _Advanced(threading.local):
    def __init__(self) -> None:
        self.matchers: dict[Matcher, None] = {}


_advanced = _Advanced()


@cache
def _executor() -> llguidance.LLExecutor:
    return llguidance.LLExecutor()


def _compute_masks(matchers: list[Matcher]) -> list[bytes]:
    """On llguidance's own threads, and without the GIL. The matchers are of one model."""
    if len(matchers) == 1:
        return [matchers[0]._matcher.compute_bitmask()]
    masks = np.empty((len(matchers), matchers[0]._size // 4), np.int32)
    fill_next_token_bitmask_par(_executor(), [(m._matcher, row) for row, m in enumerate(matchers)], masks)
    return [mask.tobytes() for mask in masks]
