"""Text to token ids, and token ids to bytes, for both of transformers' kinds of tokenizer."""

import re
from functools import cache
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..models.quirks import Quirks

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """Wraps a transformers tokenizer. Any thread may use it."""

    def __init__(self, wrapped: Any, quirks: "Quirks", add_bos: bool | None, encoder: bool) -> None:
        """`add_bos` overrules the wrapped one's habit. `encoder` is whether a prompt is read whole."""
        self.wrapped = wrapped
        self.quirks = quirks
        # The Rust tokenizer, unless this is a checkpoint's own Python one.
        self.backend: Any = getattr(wrapped, "backend_tokenizer", None)
        self._undo_training_settings()
        # What `add_special_tokens` puts around a prompt. One that is to be continued must not be closed.
        self.pair_frame = self._take_pair_frame() if encoder and self.backend is not None else []
        self.prefix, suffix = self._take_frame()
        self.suffix = suffix if encoder else []
        if add_bos is not None and (bos := wrapped.bos_token_id) is not None:
            self.prefix = [bos] * add_bos + [token for token in self.prefix if token != bos]
        self._size = len(wrapped)
        self.anchor = self.encode("a", add_special_tokens=False)[-1:]  # what follows it is mid-text
        self._anchor_length = len(self._decode(self.anchor, keep_special=True))
        self._spellings = {keep: Spellings(self, keep) for keep in (False, True)}

    @property
    def template_source(self) -> str:
        """Of all its chat templates, since a checkpoint may have several."""
        template = self.wrapped.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else template

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        (ids,) = self.encode_bare([text])
        return self.prefix + ids + self.suffix if add_special_tokens else ids

    def encode_bare(self, texts: list[str]) -> list[list[int]]:
        """Without the tokens that go around each."""
        if self.backend is None:
            return [list(self.wrapped.convert_tokens_to_ids(self.wrapped.tokenize(text))) for text in texts]
        # Only the batch calls release the GIL.
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def offsets(self, text: str) -> list[int] | None:
        """Where each of the text's own tokens starts in it. Only a Rust tokenizer knows."""
        if self.backend is None:
            return None
        return [start for start, _ in self.backend.encode_batch([text], add_special_tokens=False)[0].offsets]

    def token_id(self, name: str) -> int | None:
        """The token of exactly this name in the vocabulary, if there is one."""
        token: int | None = self.wrapped.convert_tokens_to_ids(name)  # or that of the unknown token
        return token if token is not None and self.wrapped.convert_ids_to_tokens(token) == name else None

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
        # Part of a character is decoded as U+FFFD, or by some Python tokenizers as nothing.
        if "\ufffd" not in text and (text or self.backend is not None):
            return text.encode()
        piece = self.wrapped.convert_ids_to_tokens(token)  # Only the vocabulary has its bytes.
        if isinstance(piece, bytes):
            return piece
        if match := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        if not text:  # ByT5 names a byte by the character of the same number.
            return bytes([ord(piece)]) if len(piece) == 1 and "\x80" <= piece <= "\xff" else b""
        if _byte_of().keys() >= set(piece):
            return bytes(_byte_of()[character] for character in piece)
        return text.encode()

    def _undo_training_settings(self) -> None:
        """Saved with any of these, a tokenizer would cut, pad or vary a prompt, or spell out its markers."""
        self.wrapped.split_special_tokens = False
        if self.backend is not None:
            self.backend.encode_special_tokens = False
            self.backend.no_truncation()
            self.backend.no_padding()
            if getattr(self.backend.model, "dropout", None):
                self.backend.model.dropout = None

    def _take_pair_frame(self) -> list[tuple[int | None, int]]:
        """The tokens around two texts, each with its type. None stands for a text."""
        pair = self.backend.encode("a", "a")
        entries = zip(pair.ids, pair.type_ids, pair.sequence_ids, strict=True)
        runs = groupby(entries, lambda entry: object() if entry[2] is None else entry[2])
        return [
            (token if text is None else None, kind) for _, run in runs for token, kind, text in islice(run, 1)
        ]

    def _take_frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the wrapped tokenizer puts before and after a text."""
        bare = self.encode("a", add_special_tokens=False)
        if self.backend is None:
            framed = self.wrapped.build_inputs_with_special_tokens(list(bare))
        else:
            framed = self.backend.encode("a").ids
            self.backend.post_processor = None  # All else that it does is to trim spaces off the offsets.
        start = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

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


@cache
def _byte_of() -> dict[str, int]:
    """The byte that each character stands for, in a byte-level vocabulary."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
