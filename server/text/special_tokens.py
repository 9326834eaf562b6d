"""Keeps text from outside from becoming a template's markup, with which it could forge a chat turn.

Markup is the special tokens, and the other added tokens that the template uses. Before rendering, each that
the outside text spells is swapped for a secret code. Any markup in the rendered text is then the template's
own, and the codes are tokenized as the text that they stand for.
"""

import re
import secrets
from collections.abc import Collection, Container, Iterable, Mapping
from itertools import groupby
from typing import Any

from .tokenizer import Tokenizer

_BRACKETED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # A template may put these together, from a role's name.
_WORDS_OR_SIGNS = re.compile(r"[\w\s]*|\s*\S{,2}\s*")  # In a template's source, these are only chance.


class SpecialTokenGuard:
    def __init__(self, tokenizer: Tokenizer, markers: Collection[str]) -> None:
        """`markers` are hidden from the template too, be they tokens or not."""
        self._tokenizer = tokenizer
        wrapped, source = tokenizer.wrapped, tokenizer.template_source + " ".join(markers)
        added = wrapped.added_tokens_decoder.values()
        names = {token.content for token in added if token.special or _is_markup(token.content, source)}
        names.update(wrapped.all_special_tokens)
        names.update(tokenizer.quirks.special_tokens(wrapped))
        self._ids: dict[str, int] = {
            name: wrapped.convert_tokens_to_ids(name) for name in names if name.strip()
        }
        self.markup = {*self._ids, *markers}
        self._markup_ids = frozenset(self._ids.values()) - {wrapped.unk_token_id}
        self._special = re.compile(f"({_any_of(self._ids)})" if self._ids else "(?!)")
        self._hidden = re.compile(_any_of(self.markup) or "(?!)")

        # Digits pass unchanged through a template's filters and a tokenizer's normalizer.
        secret = f"{secrets.randbits(128):039}"
        self._codes = {name: f"{secret}{index:06}" for index, name in enumerate(self.markup)}
        self._names = {code: name for name, code in self._codes.items()}
        self._code = re.compile(secret + r"\d{6}")
        if tokenizer.backend is not None:
            self._build_twin()

    def find(self, text: str) -> set[str]:
        return set(self._special.findall(text))

    def hide(self, value: Any, kept: Container[str] = ()) -> Any:
        """Takes a text, or any JSON value. Markup that is `kept` stays."""
        match value:
            case str():
                return self._hidden.sub(lambda m: m[0] if m[0] in kept else self._codes[m[0]], value)
            case Mapping():
                return {self.hide(key): self.hide(item) for key, item in value.items()}
            case list():
                return list(map(self.hide, value))
        return value

    def reveal(self, text: str) -> str:
        return self._code.sub(lambda match: self._names.get(match[0], ""), text)

    def encode(self, rendered: str) -> list[int]:
        """Tokenizes a rendered chat. With nothing hidden in it, the ids are exactly the tokenizer's."""
        parts = self._special.split(rendered)  # text, special token, text, ...
        if not self._code.search(rendered):
            ids = self._tokenizer.encode(rendered, add_special_tokens=False)
            # A normalizer can make markup of text that only resembles it.
            if sum(map(self._markup_ids.__contains__, ids)) <= len(parts) // 2:
                return ids
        parts[::2] = map(self.reveal, parts[::2])
        return self._encode_in_parts(parts) if self._tokenizer.backend is None else self._encode_whole(parts)

    def _encode_in_parts(self, parts: list[str]) -> list[int]:
        """A Python tokenizer works on the text between special tokens anyway."""
        wrapped, ids = self._tokenizer.wrapped, []
        arguments = self._tokenizer.quirks.plain_text_arguments
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self._ids[part])
            elif part:
                pieces = wrapped.tokenize(part, split_special_tokens=True, **arguments)
                ids += wrapped.convert_tokens_to_ids(pieces)
        return ids

    def _encode_whole(self, parts: list[str]) -> list[int]:
        """A Rust tokenizer treats the start of a text differently, so it must see the chat in one piece."""
        parts[1::2] = [self._codes[name] for name in parts[1::2]]
        ids = self._twin.encode_batch_fast(["".join(parts)], add_special_tokens=False)[0].ids
        return [real for token in ids for real in self._real_ids.get(token, (token,))]

    def _build_twin(self) -> None:
        """Builds a tokenizer that shares the vocabulary, and knows the special tokens only by their codes."""
        import tokenizers

        backend = self._tokenizer.backend
        self._twin = tokenizers.Tokenizer(backend.model)
        self._twin.normalizer, self._twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = {
            token_id: tokenizers.AddedToken(
                self._codes.get(token.content, token.content),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized and token.content not in self._codes,
            )
            for token_id, token in backend.get_added_tokens_decoder().items()
        }
        self._twin.add_tokens(list(added.values()))
        # A vocabulary may reach a special token by itself, as a Unigram one does: spell that one out.
        self._real_ids = {
            token_id: [piece.id for character in name for piece in backend.model.tokenize(character)]
            for name, token_id in self._ids.items()
            if backend.model.token_to_id(name) is not None and name != self._tokenizer.wrapped.unk_token
        }
        twin_ids = {token.content: i for i, token in self._twin.get_added_tokens_decoder().items()}
        self._real_ids |= {twin_ids[token.content]: [real] for real, token in added.items()}


def _is_markup(token: str, template: str) -> bool:
    return bool(_BRACKETED.fullmatch(token)) or (not _WORDS_OR_SIGNS.fullmatch(token) and token in template)


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of these words. As a trie, it is as quick for a thousand as for three."""
    words = sorted(words)
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)})" + ("?" if words[0] == "" else "")
