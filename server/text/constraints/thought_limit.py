"""Closes a thought that has used up its tokens, by allowing only those of the closing marker."""

# ruff: noqa: RUF071  (the prefixes are of markers, not of paths)

import copy
from os.path import commonprefix
from typing import Protocol, Self

from ..answers.recognition import AnswerFormat
from ..answers.thoughts import Place, ThoughtReader
from ..conversation import Chat
from ..detokenizer import Detokenizer


class Masks(Protocol):
    @property
    def mask(self) -> bytes: ...

    def advance(self, token: int) -> None: ...

    def copy(self) -> Self: ...


class ThoughtLimit:
    """The engine's `Constraint`. It adds to the request's other one, `inner`."""

    def __init__(
        self, format: AnswerFormat, chat: Chat, place: Place, vocab_size: int, inner: Masks | None
    ) -> None:
        thought, tokenizer = format.thought, format.tokenizer
        assert thought is not None
        assert chat.max_reasoning_tokens is not None
        self.inner = inner
        self._limit = chat.max_reasoning_tokens
        self._detokenizer = Detokenizer(tokenizer, False, tokenizer.anchor, format.spellings(chat))
        self._reader = ThoughtReader(thought, place, self._detokenizer)
        self._everything = b"\xff" * 4 * -(-vocab_size // 32)
        # Where the next message could be another thought, they go far enough into it to rule that out.
        nexts = [commonprefix(thought.answer_openings)]
        if thought.aside_opening and chat.tools:
            nexts.append(commonprefix([thought.aside_opening, format.calls.forms[0]]))
        self._endings = [tokenizer.encode(thought.closing + thought.next_message + n, False) for n in nexts]
        self._begun: list[list[int]] = []  # the rest of each ending that is being written

    def copy(self) -> Self:
        other = copy.copy(self)
        other.inner = self.inner and self.inner.copy()
        other._detokenizer = copy.copy(self._detokenizer)
        other._reader = self._reader.copy(other._detokenizer)
        return other

    def advance(self, token: int) -> None:
        if self.inner is not None:
            self.inner.advance(token)
        self._begun = [ending[1:] for ending in self._due() if ending[0] == token and ending[1:]]
        if not self._reader.parser.done:
            self._reader.add([token])

    @property
    def mask(self) -> bytes:
        mask = self._everything if self.inner is None else self.inner.mask
        tokens = {token for token, *_ in self._due() if mask[token // 8] >> token % 8 & 1}
        return sum(1 << token for token in tokens).to_bytes(len(mask), "little") if tokens else mask

    def _due(self) -> list[list[int]]:
        spent = self._reader.parser.thinking and self._reader.tokens >= self._limit
        # A character that has begun is finished first.
        return self._begun or (self._endings if spent and not self._detokenizer.flush() else [])
