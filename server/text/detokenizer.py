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
        self.spell = (tokenizer.spellings(keep_special) if spellings is None else spellings).__getitem__
        self._at_start = not any(map(self.spell, reversed(context)))
        # The start of a character, which has at most 3 bytes and so lies in at most 3 tokens.
        tail = b"".join(map(tokenizer.spellings(keep_special=True).__getitem__, context[-3:]))
        self._pending = tail[utf_8_decode(tail, "replace", False)[1] :]

    def add(self, ids: Sequence[int]) -> str:
        """Returns the characters that these ids complete."""
        data = self._pending + b"".join(map(self.spell, ids))
        if self._at_start and data:
            self._at_start = False
            if data.startswith(b" ") and self._tokenizer.drops_leading_space(next(filter(self.spell, ids))):
                data = data[1:]
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def left_out(self, token: int) -> str:
        """The name of a special token that adds no text. For any other token, nothing."""
        return "" if self.spell(token) else self._tokenizer.spellings(True)[token].decode(errors="replace")

    def without(self, ids: Sequence[int], end: str) -> tuple[Sequence[int], str]:
        """Takes this end off the text of all the ids added. Returns whole ids, and the text after them."""
        spell = self._tokenizer.spellings(keep_special=True)
        count, tail, size = len(ids), b"", len(end.encode()) + len(self._pending)
        while count and (len(tail) < size or (tail and tail[0] & 0xC0 == 0x80)):  # inside a character
            count -= 1
            tail = spell[ids[count]] + tail
        return ids[:count], tail[: len(tail) - size].decode(errors="replace")

    def flush(self) -> str:
        """Returns U+FFFD if the last character was cut off."""
        return self._pending.decode(errors="replace")
