"""The parser's second stage: takes the tool calls out of the answer, with one result however it is cut."""

import json
import re
import secrets
import string
from collections.abc import Sequence

from ..conversation import Tool, ToolCall
from . import arguments
from .cursor import Cursor, Reading
from .formats import CallFormat, Quoted, Tagged
from .markup import Marker, halves, marker

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9  # Mistral's templates take no other
_SPACES = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"<{}\[\]]*')
_BARE_KEY = re.compile(r"(?:^|(?<=,))\s*+([^,:]++):")


class CallParser:
    """A call's markup and the whitespace before it are dropped. Whatever is not a call stays text."""

    def __init__(self, format: CallFormat, tools: Sequence[Tool], single: bool = False) -> None:
        self.found = 0
        self._format = format
        self._tools = {tool.name: tool for tool in tools}
        self._single = single
        heads = [halves(form)[0].lstrip() for form in format.forms]
        self._tail_text = halves(format.forms[0])[1]
        ahead = format.arguments.opening[0] if isinstance(format.arguments, Tagged) else "{"
        opening = format.opening and format.opening + "\n"
        self._first = marker(*(f"{opening}{head}\n" for head in heads), ahead=ahead)
        self._next = marker(*(f"\n{format.separator}\n{head}\n" for head in heads), ahead=ahead)
        self._tail = marker(self._tail_text and "\n" + self._tail_text)

        self._text: list[str] = []
        self._calls: list[ToolCall] = []
        self._spaces: list[str] = []  # that end the text so far
        self._after_call = False  # whether nothing else has come since one
        self._cursor = Cursor()
        self._reading = self._read()

    def add(self, text: str, final: bool, stop: str = "") -> tuple[str, list[ToolCall]]:
        """Returns the text and the calls that are now certain. `stop` is a stop string that ended it."""
        lost = stop if final and self._is_closing(stop) else ""
        self._cursor.add(text + lost, final)
        next(self._reading, None)
        if final and not self._after_call:
            self._text += self._spaces
        text, calls = "".join(self._text), self._calls
        self._text, self._calls = [], []
        return text.removesuffix(lost), calls

    def closed_by(self, stop: str) -> bool:
        """Whether the text ended with a whole call, and this stop string is only the markup after one."""
        return self._after_call and self._is_closing(stop)

    def _is_closing(self, stop: str) -> bool:
        ends = (self._tail_text, self._format.closing)
        return bool(stop.strip()) and any(end.endswith(stop.strip()) for end in ends)

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self._format.bare:
            yield from cursor.run(_SPACES)
            self._say(cursor.cut())
            yield from self._read_calls(marker("", ahead="{"))
        while (yield from cursor.until(self._first, lambda _: self._say(cursor.cut()))):
            yield from self._read_calls(self._first)

    def _read_calls(self, opening: Marker) -> Reading[None]:
        cursor, known = self._cursor, False
        while head := (yield from cursor.take(opening)):
            try:
                name, arguments_json = yield from self._read_call(head[head.lastindex or 0])
            except ValueError:
                self._say(cursor.back_up())
                return
            written = cursor.cut()
            if known := name in self._tools:
                self._call(name, arguments_json)
            else:
                self._say(written)
            opening = self._next
        if known and self._format.closing:
            closing = marker("\n" + self._format.closing)
            if (yield from cursor.take(closing)) or cursor.ends_in(closing):
                cursor.cut()

    def _read_call(self, name: str) -> Reading[tuple[str, str]]:
        """Raises ValueError if it is malformed or cut off."""
        cursor, spelling = self._cursor, self._format.arguments
        if isinstance(spelling, Tagged):
            values = yield from self._read_tagged(spelling)
            return name, arguments.typed(values, self._tools.get(name))
        text = yield from self._read_object(spelling)
        call = arguments.split_call(text) if "{object}" in self._format.forms[0] else (name, text)
        # The arguments are whole without it.
        if not (yield from cursor.take(self._tail)) and not cursor.ends_in(self._tail):
            raise ValueError("the call is not closed")
        return call

    def _read_tagged(self, tags: Tagged) -> Reading[dict[str, str]]:
        cursor, values = self._cursor, {}
        opening, closing = marker("\n" + tags.opening), marker(tags.closing)
        while key := (yield from cursor.take(opening)):
            parts = [(yield from self._read_to(closing))]
            # A value may hold its own closing tag, unless what follows that is markup too.
            while not ((yield from cursor.sees(opening)) or (yield from cursor.sees(self._tail))):
                parts.append((yield from self._read_to(closing)))
            values[key[1]] = tags.closing.join(parts).removeprefix(tags.padding).removesuffix(tags.padding)
        if not (yield from cursor.take(self._tail)):
            raise ValueError("the call is not closed")
        return values

    def _read_object(self, quoted: Quoted | None) -> Reading[str]:
        """Returns it as JSON, with its numbers as the model wrote them."""
        cursor, parts, depth = self._cursor, [], 0
        while True:
            plain = yield from cursor.run(_BETWEEN_STRINGS)
            parts.append(
                _BARE_KEY.sub(lambda key: f"{arguments.dump(key[1].strip())}:", plain) if quoted else plain
            )
            if quoted and (yield from cursor.take(marker(quoted.quote))):
                parts.append(arguments.dump((yield from self._read_to(marker(quoted.quote)))))
            elif (sign := (yield from cursor.character())) == '"':
                parts.append((yield from self._read_string()))
            elif sign == "<":
                raise ValueError("the object is not closed")
            else:
                parts.append(sign)
                if not (depth := depth + (1 if sign in "{[" else -1)):
                    arguments.load(text := "".join(parts))
                    return text

    def _read_string(self) -> Reading[str]:
        """Reads on from its first quote. Models leave line breaks and tabs unescaped, which this mends."""
        cursor, parts = self._cursor, []
        while True:
            plain = yield from cursor.run(_IN_STRING)
            parts.append(json.dumps(plain, ensure_ascii=False)[1:-1])
            if (yield from cursor.character()) == '"':
                return f'"{"".join(parts)}"'
            parts.append("\\" + (yield from cursor.character()))

    def _read_to(self, closing: Marker) -> Reading[str]:
        parts: list[str] = []
        if not (yield from self._cursor.until(closing, parts.append)):
            raise ValueError("the value is not closed")
        yield from self._cursor.take(closing)
        return "".join(parts)

    def _say(self, text: str) -> None:
        if kept := text.rstrip():
            self._text += [*self._spaces, kept]
            self._spaces, self._after_call = [], False
        if len(kept) < len(text):
            self._spaces.append(text[len(kept) :])

    def _call(self, name: str, arguments_json: str) -> None:
        self._spaces, self._after_call = [], True
        if not (self._single and self.found):
            call_id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
            self._calls.append(ToolCall(call_id, name, arguments_json))
            self.found += 1
