"""Finds a model's answer format. No checkpoint declares it, so it is learned by rendering probes."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from ..conversation import Chat
from ..probes import ANSWER, ARGUMENTS, QUESTION, THOUGHT, TOOL, Probe, exchange
from ..tokenizer import Spellings, Tokenizer
from .calls import CallParser
from .formats import CALL_FORMATS, HERMES, THOUGHT_FORMATS, CallFormat, ThoughtFormat
from .thoughts import Place

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # under which templates read an earlier one
_TAIL_TOKENS = 32  # enough for a marker that is spelt byte by byte


@dataclass(frozen=True)
class FoundCall:
    format: CallFormat
    lead: str  # how the template starts it


class AnswerFormat:
    """How one model writes its answers, in its own tokens."""

    def __init__(self, tokenizer: Tokenizer, probe: Probe, switches: Sequence[dict[str, Any]]) -> None:
        """`switches` are the template arguments that turn thinking on and off."""
        self.tokenizer = tokenizer
        self.thought = _find_thought(probe, switches)
        found = (find_call(probe(exchange(*way), [TOOL])) for way in _WAYS_TO_CALL)
        self.own_calls = next((call.format for call in found if call), None)
        self.calls = self.own_calls or HERMES

        ending = self.own_calls and self.own_calls.turn_end and tokenizer.token_id(self.own_calls.turn_end)
        self.turn_ends = [ending] if ending else []

        # Markers that are special tokens have no text, yet the parser finds them in text.
        self.special: dict[str, int] = {}
        self._spellings = {tools: Spellings(tokenizer, keep_special=False) for tools in (False, True)}
        formats: list[ThoughtFormat | CallFormat] = [self.thought] if self.thought else []
        for format in (*formats, self.calls):
            for token in tokenizer.encode(" ".join(_markup(astuple(format)[1:])), add_special_tokens=False):
                name = tokenizer.spell(token, keep_special=True).strip()
                if name and not tokenizer.spell(token, False) and token != tokenizer.wrapped.unk_token_id:
                    self.special[name.decode()] = token
                    self._spellings[True][token] = name
                    if format is self.thought:
                        self._spellings[False][token] = name

    def spellings(self, chat: Chat) -> Spellings:
        return self._spellings[bool(chat.tools)]

    def call_parser(self, chat: Chat) -> CallParser:
        return CallParser(self.calls, list(filter(chat.allows, chat.tools)), chat.single_tool_call)

    def place(self, chat: Chat, prompt: Sequence[int]) -> Place:
        if (thought := self.thought) is None:
            return Place.ANSWER
        if chat.continue_final_message and (begun := chat.messages[-1].content):
            thinking = begun.lstrip().startswith(thought.opening) and thought.closing not in begun
            return Place.THOUGHT if thinking else Place.ANSWER
        spellings = self.tokenizer.spellings(keep_special=True)
        tail = b"".join(spellings[token] for token in prompt[-_TAIL_TOKENS:]).decode(errors="replace")
        if tail.rstrip().endswith(thought.opening):
            return Place.THOUGHT
        if tail.endswith(thought.closing):
            return Place.CLOSED
        return (
            Place.ANSWER
            if tail.rstrip().endswith((thought.closing, *thought.answer_openings))
            else Place.START
        )


# The arguments as an object or as text, and the content beside them.
_WAYS_TO_CALL = [
    (arguments, content) for content in ("", None) for arguments in (ARGUMENTS, json.dumps(ARGUMENTS))
]


def find_call(rendered: str) -> FoundCall | None:
    """The format whose parser reads the probe's call, from the last place at which it can."""
    value_at = rendered.find(ARGUMENTS["word"])
    for format in CALL_FORMATS:
        signs = {(format.opening + form).lstrip()[0] for form in format.forms} | set("{" * format.bare)
        # An object alone is a call only if it has the format's own key: many others have one inside.
        if format.bare and f'"{format.arguments_key}"' not in rendered[:value_at][-40:]:
            continue
        for start in range(value_at - 1, max(value_at - 200, -1), -1):
            if rendered[start] in signs:
                calls = CallParser(format, [TOOL]).add(rendered[start:], final=True)[1]
                if [json.loads(call.arguments_json) for call in calls] == [ARGUMENTS]:
                    lead = rendered[len(rendered[:start].rstrip(" ")) :].partition(TOOL.name)[0]
                    return FoundCall(format, "".join(lead.partition("{")[:2]))
    return None


def _find_thought(probe: Probe, switches: Sequence[dict[str, Any]]) -> ThoughtFormat | None:
    thought = dict.fromkeys(THOUGHT_KEYS, THOUGHT)
    question, call, result = exchange(ARGUMENTS, "")
    prompts = [probe([QUESTION], **switch) for switch in ({}, *switches)]
    shown = "".join(
        [*prompts, probe([question, call | thought, result], [TOOL]), probe([QUESTION, ANSWER | thought])]
    )
    for format in THOUGHT_FORMATS:
        if format.opening in shown and format.closing in shown:
            return format
        if any(prompt.rstrip().endswith(format.opening) for prompt in prompts):
            return format
        # Some templates only take the thought out of an earlier answer.
        inline = f"{format.opening}{THOUGHT}{format.closing}{ANSWER['content']}"
        earlier = probe([QUESTION, ANSWER | {"content": inline}, QUESTION])
        if ANSWER["content"] in earlier and THOUGHT not in earlier:
            return format
    return None


def _markup(fields: tuple[Any, ...]) -> Iterator[str]:
    for field in fields:
        if isinstance(field, str):
            yield re.sub(r"\{\w+\}", " ", field)
        elif isinstance(field, tuple):
            yield from _markup(field)
