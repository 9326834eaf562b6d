"""Reads text that is still arriving. Each read is a generator, which yields while it needs more."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from .markup import Marker

T = TypeVar("T")
Reading = Generator[None, None, T]


class Cursor:
    """What has been read is set aside, so that a piece costs its own length, however much is pending."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._offset = 0  # of `_text`, in the whole
        # What has been read since the last cut: these pieces, and `_text` from `_start`.
        self._aside: list[str] = []
        self._start = 0
        self._read_twice = 0  # how far, in the whole

    def add(self, text: str, final: bool) -> None:
        if self._start < self._at:
            self._aside.append(self._text[self._start : self._at])
        self._offset += self._at
        self._text, self._start, self._at, self.ended = self._text[self._at :] + text, 0, 0, final

    def cut(self) -> str:
        """Returns what has been read since the last cut."""
        read = "".join(self._aside) + self._text[self._start : self._at]
        self._aside.clear()
        self._start = self._at
        return read

    def back_up(self) -> str:
        """Like `cut`, but leaves all except the first character to be read again, unless it already has been.

        Reading any text at most twice is what keeps the time linear.
        """
        read, end = self.cut(), self._offset + self._at
        if end - len(read) < self._read_twice:
            return read
        self._read_twice = end
        if len(read) > self._at:
            self._text, self._offset = read + self._text[self._at :], end - len(read)
        self._start = self._at = end - len(read) + 1 - self._offset
        return read[0]

    def sees(self, marker: Marker) -> Reading[re.Match[str] | None]:
        while not (match := marker.match(self._text, self._at)):
            if self.ended or not marker.may_match(self._text, self._at):
                return None
            yield
        return match

    def take(self, marker: Marker) -> Reading[re.Match[str] | None]:
        if match := (yield from self.sees(marker)):
            self._at = match.end()
        return match

    def ends_in(self, marker: Marker) -> bool:
        """Whether the text has ended with the start of this marker, or before it. If so, takes the rest."""
        if cut_off := self.ended and marker.may_match(self._text, self._at):
            self._at = len(self._text)
        return cut_off

    def character(self) -> Reading[str]:
        while self._at == len(self._text):
            if self.ended:
                raise ValueError("the text has ended")
            yield
        self._at += 1
        return self._text[self._at - 1]

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes a pattern of the form `[...]*`."""
        parts = []
        while match := characters.match(self._text, self._at):
            parts.append(match[0])
            self._at = match.end()
            if self.ended or self._at < len(self._text):
                break
            yield
        return "".join(parts)

    def until(self, marker: Marker, give: Callable[[str], object]) -> Reading[bool]:
        """Hands over the text before the marker, as it comes. Returns whether there is one."""
        while True:
            match, end = marker.search(self._text, self._at, self.ended)
            text, self._at = self._text[self._at : end], end
            give(text)
            if match or self.ended:
                return match is not None
            yield
