"""Finds stop strings in text that arrives in pieces, and holds back whatever may be the start of one."""

from bisect import bisect_right
from collections.abc import Iterable


class StopScanner:
    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(strings)
        self._clear: list[str] = []  # text that is part of no match
        self._held = ""
        self.match = ""

    def add(self, text: str, may_match: bool) -> None:
        """Sets `match` if this text completes a stop string. The one that starts first wins."""
        known, window = len(self._held), self._held + text
        if may_match:
            matches = [
                (start, string)
                for string in self._strings
                if (start := window.find(string, max(0, known - len(string) + 1))) >= 0
            ]
            if matches:
                start, self.match = min(matches)
                self._clear.append(window[:start])
                self._held = ""
                return
        start = next((i for i in range(len(window)) if self._could_grow(window[i:])), len(window))
        self._clear.append(window[:start])
        self._held = window[start:]

    def take(self, final: bool) -> str:
        """Returns the new text that is safe to send: at the end, all of it."""
        text = "".join(self._clear)
        self._clear.clear()
        return text + self._held if final else text

    def _could_grow(self, text: str) -> bool:
        # If any longer string starts with the text, the next one in sorted order does.
        index = bisect_right(self._strings, text)
        return index < len(self._strings) and self._strings[index].startswith(text)
