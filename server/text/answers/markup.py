"""Reads the notation of formats.py, and finds such markup in text that may be incomplete."""

import re
from functools import cache

NAME = r"[A-Za-z0-9_.:/-]{1,128}"
KEY = r'[^<>"\n]{1,256}'
ID = "[A-Za-z0-9]{1,32}"
GAP, SPACE = "\n", " "  # as pieces: whitespace that may be left out, and whitespace that parts two words

# Every pattern is of a bounded length, so only so much text is ever held back and read again.
_PATTERNS = {
    "{name}": f"({NAME})",
    "{key}": f"({KEY})",
    "{id}": ID,
    GAP: r"\s{0,128}+",
    SPACE: r"\s{1,128}+",
}


def pieces(markup: str) -> list[str]:
    """Splits it into literal text, placeholders, GAP and SPACE."""
    markup = re.sub(r"\s+", GAP, markup)
    markup = re.sub(r"(?<=[\w}])\n(?=\w)", SPACE, markup)
    return [piece for piece in re.split(r"(\s|\{(?:name|key|id)\})", markup) if piece]


def halves(form: str) -> tuple[str, str]:
    """What comes before a call's arguments, or its object, and what comes after."""
    head, tail = re.split(r"\{(?:arguments|object)\}", form)
    return head, tail


class Marker:
    """Any one of some pieces of markup. A match's last group is its name or key."""

    def __init__(self, forms: tuple[str, ...], ahead: str) -> None:
        atoms = [[atom for piece in pieces(form) for atom in _atoms(piece)] for form in forms]
        if ahead:
            atoms = [[*form, f"(?={re.escape(ahead)})"] for form in atoms]
        self._whole = re.compile("|".join(map("".join, atoms)))
        self._start = re.compile("|".join("".join(rf"(?:{a}|\Z)" for a in form) + r"\Z" for form in atoms))

    def match(self, text: str, at: int) -> re.Match[str] | None:
        return self._whole.match(text, at)

    def may_match(self, text: str, at: int) -> bool:
        """Whether the text from here to its end is the start of a match."""
        return self._start.match(text, at) is not None

    def search(self, text: str, at: int, final: bool) -> tuple[re.Match[str] | None, int]:
        """Returns the next match, and where the text that is part of none ends."""
        if match := self._whole.search(text, at):
            return match, match.start()
        start = None if final else self._start.search(text, at)
        return None, start.start() if start else len(text)


@cache
def marker(*forms: str, ahead: str = "") -> Marker:
    """`ahead` is a character that must follow."""
    return Marker(forms, ahead)


def _atoms(piece: str) -> list[str]:
    return [_PATTERNS[piece]] if piece in _PATTERNS else list(map(re.escape, piece))
