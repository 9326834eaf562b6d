"""A checkpoint's bans on tokens that depend on what has been written, as a mask for the engine."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Self


class Bans:
    """The engine's `Constraint`, for one request."""

    mask: bytes

    def __init__(
        self,
        context: Sequence[int],
        vocab_size: int,
        early: Mapping[int, int],
        phrases: Iterable[tuple[int, ...]],
        unique_ngram_size: int,
    ) -> None:
        """`early` says for how many of the answer's first places a token is banned. A size of 0 is off."""
        self._tokens = list(context)
        self._context_length = len(context)
        self._vocab_size = vocab_size
        self._early = early
        self._ngram_size = unique_ngram_size
        self._banned_after: dict[tuple[int, ...], frozenset[int]] = {}
        self._lengths: set[int] = set()  # of its keys
        for phrase in phrases:
            self._ban(phrase)
        if unique_ngram_size:
            for end in range(unique_ngram_size, len(context) + 1):
                self._ban(context[end - unique_ngram_size : end])
        self._compute_mask()

    def copy(self) -> Self:
        other = copy.copy(self)
        other._tokens, other._lengths = self._tokens.copy(), self._lengths.copy()
        other._banned_after = self._banned_after.copy()
        return other

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        if 0 < self._ngram_size <= len(self._tokens):
            self._ban(self._tokens[-self._ngram_size :])
        self._compute_mask()

    def _ban(self, phrase: Sequence[int]) -> None:
        start = tuple(phrase[:-1])
        self._banned_after[start] = self._banned_after.get(start, frozenset()) | {phrase[-1]}
        self._lengths.add(len(phrase) - 1)

    def _compute_mask(self) -> None:
        written = len(self._tokens) - self._context_length
        banned = {token for token, places in self._early.items() if written < places}
        for length in self._lengths:
            if length <= len(self._tokens):
                banned.update(self._banned_after.get(tuple(self._tokens[len(self._tokens) - length :]), ()))
        mask = bytearray(b"\xff" * 4 * -(-self._vocab_size // 32))
        for token in banned:
            if 0 <= token < self._vocab_size:
                mask[token // 8] &= ~(1 << token % 8)
        self.mask = bytes(mask)
