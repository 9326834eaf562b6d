"""Finds stop strings in text that arrives in pieces, and holds back whatever may be the start of one."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import compress


class StopScanner:
    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(strings)
        self._clear: list[str] = []  # text that is part of no match
        self._held = ""
        self._shown = b""  # for each held character, whether it is part of the answer's text
        self.match = ""
        self.cut = ""  # the match, and all that came after it

    def add(self, text: str, may_match: bool, special: str = "") -> None:
        """Sets `match` if this text completes a stop string. The one that starts first wins.

        `special` is the name of a token that the text leaves out. A stop string may spell it, whole.
        """
        if special and not any(special in string for string in self._strings):
            special = ""
        known, window = len(self._held), self._held + text + special
        shown = self._shown + b"\1" * len(text) + bytes(len(special))
        matches = [
            (start, string)
            for string in self._strings
            if may_match and (start := window.find(string, max(0, known - len(string) + 1))) >= 0
            if special in string
        ]
        if matches:
            start, self.match = min(matches)
            self.cut, window = window[start:], window[:start]
        else:
            start = next((i for i in range(len(window)) if self._could_grow(window[i:])), len(window))
        self._clear.append("".join(compress(window[:start], shown)))
        self._held, self._shown = window[start:], shown[start:]

    def take(self, final: bool) -> str:
        """Returns the new text that is safe to send: at the end, all of it."""
        text = "".join(self._clear)
        self._clear.clear()
        return text + "".join(compress(self._held, self._shown)) if final else text

    def _could_grow(self, text: str) -> bool:
        # If any longer string starts with the text, the next one in sorted order does.
        index = bisect_right(self._strings, text)
        return index < len(self._strings) and self._strings[index].startswith(text)
