"""The kinds of constraint that a caller may put on an answer."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class JsonSchema:
    text: str


@dataclass(slots=True)
class Regex:
    text: str


@dataclass(slots=True)
class Choices:
    options: Sequence[str]


@dataclass(slots=True)
class LarkGrammar:
    text: str


Constraint = JsonSchema | Regex | Choices | LarkGrammar
