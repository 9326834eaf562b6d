"""Collects the rules of one Lark grammar, and writes a format's markup in it."""

import json
import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from ...errors import invalid
from ..answers import markup
from ..json_text import SPACE
from . import schemas

ANY_TEXT = "/(?s:.*)/"
# Forcing would run the tokenizer, which is Python here, on the scheduler thread. Without it, the model
# chooses how the fixed parts of an answer are cut into tokens.
_OPENING = f'%llguidance {{"no_forcing": true}}\nSPACE: /{SPACE}/'
_TERMINALS = {markup.GAP: "SPACE?", markup.SPACE: '" "', "{id}": f"/{markup.ID}/"}
_BYTES = 4 << 20  # References let a small schema spell a huge grammar.


class Rules:
    """llguidance's lexer never backs up, so all the markup between two special tokens is one terminal."""

    def __init__(self, special: Mapping[str, int], field: str) -> None:
        self.field = field
        self.grammars: list[dict[str, Any]] = []  # that these rules refer to
        self._special = special
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._lines = [_OPENING]
        self._names: dict[tuple[str, str], str] = {}
        self._room = _BYTES

    def finish(self, start: str) -> str:
        top = {"lark_grammar": "\n".join([*self._lines, f"start: {start}", ""])}
        return json.dumps({"grammars": [top, *self.grammars]})

    def spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise invalid(self.field, "cannot be enforced: it is too complex; simplify it")

    def new_name(self) -> str:
        name = self._names["", str(len(self._names))] = f"rule_{len(self._names)}"
        return name

    def add(self, head: str, body: str) -> None:
        self.spend(len(head) + len(body))
        self._lines.append(f"{head}: {body}")

    def define(self, body: str, kind: str = "rule", attributes: str = "") -> str:
        """Returns its name. A `kind` in capitals makes a terminal."""
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}_{len(self._names)}"
            self.add(name + attributes, body)
        return self._names[kind, body]

    def json(self, schema: dict[str, Any]) -> str:
        """Each schema is a grammar of its own, so that its `$ref`s stay its own."""
        if (key := ("json", json.dumps(schema))) not in self._names:
            self.spend(len(key[1]))
            self._names[key] = f"json_{len(self._names)}"
            self.grammars += schemas.grammars(self._names[key], json.loads(key[1]), self.field)
        return f"@{self._names[key]}"

    def markup(self, text: str, field: str = "") -> str:
        """`field` is the terminal for its {name} or {key}."""
        return self._symbols(self._parts(text, field))

    def literal(self, text: str) -> str:
        return self._symbols(self._literal_parts(text))

    def until(self, body: str, text: str, field: str = "") -> str:
        """What the terminal `body` allows, and then this markup, as soon as it starts."""
        first = markup.pieces(text)[0]
        trigger = next(filter(None, self._splitter.split(first)))
        before = self.define(body, "BODY")
        # The parser reads text, so a special marker counts even when it is spelt in ordinary tokens.
        ends = self.define(f"{before} {json.dumps(trigger)}", "lazy", "[lazy]")
        if trigger in self._special:
            ends = self.define(f"{ends} | {before} <[{self._special[trigger]}]>")
        return f"{ends} {self._symbols(self._parts(text, field, skipped=trigger))}"

    def _parts(self, text: str, field: str, skipped: str = "") -> list[str | int]:
        terminals, parts = _TERMINALS | {"{name}": field, "{key}": field}, list[str | int]()
        for index, piece in enumerate(markup.pieces(text)):
            piece = piece if index else piece.removeprefix(skipped)
            parts += [terminals[piece]] if piece in terminals else self._literal_parts(piece)
        return parts

    def _literal_parts(self, text: str) -> list[str | int]:
        return [self._special.get(part, json.dumps(part)) for part in self._splitter.split(text) if part]

    def _symbols(self, parts: list[str | int]) -> str:
        symbols = []
        for special, run in groupby(parts, key=lambda part: isinstance(part, int)):
            if special:
                symbols += [f"<[{token}]>" for token in run]
            else:
                symbols.append(self.define(" ".join(map(str, run)), "MARKUP"))
        return " ".join(symbols)
