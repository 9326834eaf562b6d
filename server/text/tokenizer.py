"""Text to token ids, and token ids to bytes, for both of transformers' kinds of tokenizer."""

import re
from typing import Any

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE)))
}


class Tokenizer:
    """Wraps a transformers tokenizer. Any thread may use it."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        # The Rust tokenizer, unless this is a checkpoint's own Python one.
        self.backend: Any = getattr(wrapped, "backend_tokenizer", None)
        if self.backend is not None:
            # A tokenizer.json saved after training may carry these, and a prompt is never cut or padded.
            self.backend.no_truncation()
            self.backend.no_padding()
        self._size = len(wrapped)
        self.anchor = self.encode("a", add_special_tokens=False)[-1:]  # what follows it is mid-text
        self._anchor_length = len(self._decode(self.anchor, keep_special=True))
        self._spellings = {keep: Spellings(self, keep) for keep in (False, True)}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self.backend is None:
            return list(self.wrapped.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        # Only the batch calls release the GIL.
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def spellings(self, keep_special: bool) -> "Spellings":
        return self._spellings[keep_special]

    def drops_leading_space(self, token: int) -> bool:
        """Whether this token's space is only SentencePiece's mark of a word, when it starts a text."""
        return not self._decode([token], keep_special=True).startswith(" ")

    def spell(self, token: int, keep_special: bool) -> bytes:
        """The bytes that a token adds in the middle of a text. None, if the tokenizer does not know it."""
        if self.backend is None and token >= self._size:
            return b""
        text = self._decode([*self.anchor, token], keep_special)[self._anchor_length :]
        if "\ufffd" not in text:
            return text.encode()
        # Probably part of a character, so that only the vocabulary has its bytes.
        piece = self.wrapped.convert_ids_to_tokens(token)
        if isinstance(piece, bytes):
            return piece
        if match := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        if _BYTE_OF.keys() >= set(piece):
            return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        if self.backend is None:
            text = self.wrapped.decode(
                ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
            )
        else:
            text = self.backend.decode(ids, skip_special_tokens=not keep_special)
        return str(text)


class Spellings(dict[int, bytes]):
    """Each token's bytes, asked of the tokenizer once. After that, even a slow tokenizer streams fast."""

    def __init__(self, tokenizer: Tokenizer, keep_special: bool) -> None:
        self._tokenizer = tokenizer
        self._keep_special = keep_special

    def __missing__(self, token: int) -> bytes:
        spelling = self[token] = self._tokenizer.spell(token, self._keep_special)
        return spelling
