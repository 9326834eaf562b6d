"""Token ids to text, a few at a time. The text is the same however the ids are grouped."""

from codecs import utf_8_decode
from collections.abc import Sequence

from .tokenizer import Spellings, Tokenizer


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        keep_special: bool,
        context: Sequence[int] = (),
        spellings: Spellings | None = None,
    ) -> None:
        """`context` is what the ids continue. Its own text is not returned."""
        self._tokenizer = tokenizer
        self._spell = (tokenizer.spellings(keep_special) if spellings is None else spellings).__getitem__
        self._at_start = not any(map(self._spell, reversed(context)))
        # The start of a character, which has at most 3 bytes and so lies in at most 3 tokens.
        tail = b"".join(map(tokenizer.spellings(keep_special=True).__getitem__, context[-3:]))
        self._pending = tail[utf_8_decode(tail, "replace", False)[1] :]

    def add(self, ids: Sequence[int]) -> str:
        """Returns the characters that these ids complete."""
        data = self._pending + b"".join(map(self._spell, ids))
        if self._at_start and data:
            self._at_start = False
            if data.startswith(b" ") and self._tokenizer.drops_leading_space(next(filter(self._spell, ids))):
                data = data[1:]
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """Returns U+FFFD if the last character was cut off."""
        return self._pending.decode(errors="replace")
