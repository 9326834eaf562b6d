"""A schema's patterns are JavaScript's or Python's, and llguidance's are Rust's."""

import re

# Each alternative always matches to its end, so that a scan takes linear time.
_TOKEN = re.compile(
    r"\[(?:\[:\w+:\]|\\.|[^\]])*+\]?|\\k<\w*+>?|\(\?P=\w*+\)?|\\[1-9]\d*+|\\.|\(\?<?[=!]|.", re.DOTALL
)
_IN_CLASS = re.compile(r"\[:\w++:\]|\\[dwsDWS]-|-\\[dwsDWS]|\\.|\[", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACKREFERENCE = re.compile(r"\\k<|\(\?P=|\\[1-9]")
_SPELLINGS = {"[^]": r"[\s\S]", r"\Z": "$"}


def respelt(pattern: str) -> str:
    """The same pattern, without what Rust would refuse or read in another way."""

    def in_class(match: re.Match[str]) -> str:
        text = match[0]
        return text if text.startswith("[:") or text == r"\-" else re.sub(r"^\[|-", r"\\\g<0>", text)

    def token(text: str) -> str:
        if text in _SPELLINGS:
            return _SPELLINGS[text]
        return "[" + _IN_CLASS.sub(in_class, text[1:]) if text.startswith("[") and "&&" not in text else text

    return "".join(map(token, _TOKEN.findall(pattern)))


def regular(pattern: str) -> str:
    """One that a finite automaton can follow, and that matches all that this one does."""
    kept, depth = [], 0  # inside a look-around
    for token in _TOKEN.findall(pattern):
        if depth or token in _LOOK_AROUND:
            depth += (token == "(" or token in _LOOK_AROUND) - (token == ")")
        elif _BACKREFERENCE.match(token):
            kept.append(r"(?:[\s\S]*)")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)
