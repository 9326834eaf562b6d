"""Lark rules for the structure of an answer, from its format: the thought, and tool calls."""

import json
from collections.abc import Mapping
from typing import Any

from ..answers.formats import CallFormat, ThoughtFormat
from ..answers.markup import GAP, halves
from ..answers.recognition import AnswerFormat
from ..answers.thoughts import Place
from ..json_text import SPACED_LARK
from .arguments import arguments_rule
from .lark import ANY_TEXT, Rules

_LINE_BREAKS = r"/\n{1,4}/?"


def answer(rules: Rules, format: AnswerFormat, place: Place, text: str, calls: str) -> str:
    """A thought, where there may be one, and then the text or the calls. One of those may be empty."""
    thought = format.thought
    if thought is None or place is Place.ANSWER:
        return " | ".join(filter(None, (text, calls)))
    after = _LINE_BREAKS
    if thought.next_message:
        after = rules.markup(thought.next_message)
        text = text and f"({' | '.join(map(rules.markup, thought.answer_openings))}) ({text})"
    either = rules.define(" | ".join(filter(None, (text, calls))))
    if place is Place.CLOSED:
        return f"{after} {either}"
    # A call that is only drafted may still have the special tokens of one.
    others = [str(token) for name, token in format.special.items() if name not in thought.closing]
    drafts = f"({rules.define(ANY_TEXT, 'BODY')} <[{','.join(others)}]>)*" if others else ""
    thinking = f"{drafts} {rules.until(ANY_TEXT, thought.closing)} {after}"
    if place is Place.THOUGHT:
        return f"{thinking} {either}"
    return f"({rules.until('SPACE?', thought.opening)} {thinking})? {either}"


def free_text(format: AnswerFormat) -> str:
    """Whatever the parser takes for text, up to the markup that opens a call."""
    return r"/\s*([^\s{](?s:.*))?/" if format.calls.bare else ANY_TEXT


def calls(
    rules: Rules, answer_format: AnswerFormat, tools: Mapping[str, Any], single: bool, free: bool
) -> str:
    """Takes each tool's schema. If `free`, text may come first."""
    format, thought = answer_format.calls, answer_format.thought
    rests = _call_rests(rules, format, tools)

    def call(before: str, after_text: bool = False) -> str:
        def head(text: str, name: str) -> str:
            return (
                rules.until(free_text(answer_format), text, name) if after_text else rules.markup(text, name)
            )

        heads = [before + halves(form)[0] for form in format.forms]
        return rules.define(
            " | ".join(f"{head(text + GAP, name)} {rest}" for name, rest in rests for text in heads)
        )

    if free and thought and thought.aside_opening:
        first = f"({_aside(rules, thought)})? {call(format.opening)}"
    else:
        first = call(format.opening, after_text=True) if free else call(GAP + format.opening)
    if format.bare:
        first = f"({first} | {call('')})"
    more = f"{call(GAP + format.separator)}*" if format.parallel and not single else ""
    return f"{first} {more} {rules.markup(format.closing and GAP + format.closing)}"


def _aside(rules: Rules, thought: ThoughtFormat) -> str:
    ending = thought.closing + thought.next_message
    return f"{rules.markup(thought.aside_opening)} {rules.until(ANY_TEXT, ending)}"


def _call_rests(rules: Rules, format: CallFormat, tools: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The terminal for each name that a call's head may have, and the symbols that follow that head."""
    tail = halves(format.forms[0])[1]
    tail = rules.markup(tail and GAP + tail)
    symbols = {name: arguments_rule(rules, format.arguments, schema) for name, schema in tools.items()}
    if "{object}" not in format.forms[0]:
        return [(json.dumps(name), f"{symbol} {tail}") for name, symbol in symbols.items()]

    def string(text: str) -> str:
        return json.dumps(json.dumps(text))

    key = string(format.arguments_key)
    members = " | ".join(f'{string(name)} "," {key} ":" {symbol}' for name, symbol in symbols.items())
    # Cut and spaced as JSON is, a call does not shut out a JSON answer.
    whole = rules.define(f'%lark {{\n{SPACED_LARK}start: "{{" {string("name")} ":" ({members}) "}}"\n}}')
    return [("", f"{whole} {tail}")]
