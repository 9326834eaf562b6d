"""The parser's first stage: parts the thought from the answer, with one result however the text is cut."""

import copy
from collections.abc import Sequence
from enum import Enum, auto

from ..detokenizer import Detokenizer
from .formats import ThoughtFormat
from .markup import marker


class Place(Enum):
    """Where a prompt leaves the model."""

    START = auto()  # it may open a thought
    THOUGHT = auto()
    CLOSED = auto()  # just after a thought, so that line breaks are not yet the answer
    ANSWER = auto()


class ThoughtParser:
    """The markers, and the line breaks beside them, are dropped."""

    def __init__(self, format: ThoughtFormat, place: Place) -> None:
        self.thinking = place is Place.THOUGHT
        self.held = ""  # what may be the start of a marker
        # Some models open a thought again, though the prompt has.
        self.at_start = place in (Place.START, Place.THOUGHT)
        self._trimming = place in (Place.THOUGHT, Place.CLOSED)
        self._line_breaks = 0  # that end the thought so far
        self._in_message = False  # whether text has come since the last marker
        self._format = format
        self._opening, self._closing = marker("\n" + format.opening), marker(format.closing)
        frames = (format.opening, format.closing, format.next_message, format.aside_opening)
        self._frame = marker(*frames, *format.answer_openings) if format.next_message else None

    @property
    def done(self) -> bool:
        """Whether all further text is the answer, as it is."""
        return not (self.thinking or self.at_start or self._trimming or self._frame)

    def add(self, text: str, final: bool = False) -> tuple[str, str]:
        """Returns the thought and the answer that are now certain."""
        text, at, self.held = self.held + text, 0, ""
        if self.at_start:
            if match := self._opening.match(text, 0):
                at, self.thinking, self._trimming = match.end(), True, True
            elif self._opening.may_match(text, 0):
                if not final:
                    self.held = text
                    return "", ""
                text = _without_cut_marker(text)
            self.at_start = False

        thought: list[str] = []
        answer: list[str] = []
        while sought := self._closing if self.thinking else self._frame:
            match, clear = sought.search(text, at, final=False)
            rest = _without_cut_marker(text[clear:]) if final and not match else ""
            (thought if self.thinking else answer).append(self._trim(text[at:clear] + rest))
            self._in_message |= clear > at
            if not match:
                self.held = "" if final else text[clear:]
                return "".join(thought), "".join(answer)
            at = match.end()
            if self._in_message and match[0] == self._format.aside_opening:  # It ends a call's head too.
                answer.append(match[0])
                continue
            self._in_message = False
            if self.thinking or match[0] == self._format.opening:
                self.thinking, self._trimming, self._line_breaks = not self.thinking, True, 0
        return "".join(thought), self._trim(text[at:])

    def _trim(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip("\n")
            self._trimming = not text
        if not self.thinking:
            return text
        kept = text.rstrip("\n")
        before = "\n" * self._line_breaks if kept else ""
        self._line_breaks += len(text) - len(kept) - len(before)
        return before + kept


def _without_cut_marker(start: str) -> str:
    """The start of a marker ends the text. With a whole tag in it, it cannot be anything else."""
    return "" if ">" in start else start


class ThoughtReader:
    """Gives a ThoughtParser tokens, and counts those of the thought."""

    def __init__(self, format: ThoughtFormat, place: Place, detokenizer: Detokenizer) -> None:
        self.parser = ThoughtParser(format, place)
        self.tokens = 0
        self._detokenizer = detokenizer
        self._sign = format.closing[0].encode()  # Every marker starts with it.
        self._undecided = 0  # tokens that may be part of an opening marker

    def copy(self, detokenizer: Detokenizer) -> "ThoughtReader":
        other = copy.copy(self)
        other.parser, other._detokenizer = copy.copy(self.parser), detokenizer
        return other

    def add(self, ids: Sequence[int]) -> tuple[str, str]:
        parser, at, thought, answer = self.parser, 0, [], []
        while at < len(ids) and not parser.done:
            end, was_thinking = self._run_end(ids, at), parser.thinking
            new_thought, new_answer = parser.add(self._detokenizer.add(ids[at:end]))
            thought.append(new_thought)
            answer.append(new_answer)
            self._undecided += end - at
            if was_thinking or parser.thinking:
                self.tokens += self._undecided
            if was_thinking or parser.thinking or not parser.held:
                self._undecided = 0
            at = end
        return "".join(thought), "".join(answer) + self._detokenizer.add(ids[at:])

    def flush(self) -> tuple[str, str]:
        return self.parser.add(self._detokenizer.flush(), final=True)

    def _run_end(self, ids: Sequence[int], at: int) -> int:
        """Tokens that cannot be part of a marker are read together, and the others one by one."""
        if self.parser.held or self.parser.at_start:
            return at + 1
        spell, sign = self._detokenizer.spell, self._sign
        return next((max(i, at + 1) for i in range(at, len(ids)) if sign in spell(ids[i])), len(ids))
