"""Checks a query's constraint, and writes it and any enforced tool calls as one llguidance grammar."""

import json
from typing import Any

import llguidance

from ... import limits
from ...errors import FieldPath, invalid
from .. import tools
from ..answers.recognition import AnswerFormat
from ..answers.thoughts import Place
from ..conversation import Chat, Tool
from ..json_text import read_object
from . import schemas, structure
from .kinds import Choices, Constraint, JsonSchema, LarkGrammar, Regex
from .lark import Rules

_KINDS = {
    JsonSchema: ("constraint.json_schema", limits.SCHEMA_BYTES),
    Regex: ("constraint.regex", limits.REGEX_BYTES),
    Choices: ("constraint.choices", limits.SCHEMA_BYTES),
    LarkGrammar: ("constraint.lark_grammar", limits.LARK_BYTES),
}


def constrained_field(constraint: Constraint | None, chat: Chat | None) -> str:
    """The field that constrains this query's answer. Empty, if none does."""
    if constraint is not None:
        return _KINDS[type(constraint)][0]
    if chat is None:
        return ""
    if chat.require_tool_call:
        return "chat.require_tool_call"
    return "chat.tools" if any(tool.strict or not chat.allows(tool) for tool in chat.tools) else ""


def check(constraint: Constraint | None, chat: Chat | None, field: str) -> None:
    """The checks that are quick enough for the event loop."""
    if constraint is None:
        return
    if chat is not None and chat.require_tool_call:
        raise invalid(
            field,
            "would never apply, as ",
            FieldPath("chat.require_tool_call"),
            " allows only calls: unset one",
        )
    texts = constraint.options if isinstance(constraint, Choices) else [constraint.text]
    limits.check_count(field, texts, limits.CHOICES)
    limits.check_bytes(field, sum(len(text.encode()) for text in texts), _KINDS[type(constraint)][1])
    if not any(texts):
        raise invalid(field, "is empty: fill it in, or leave the constraint unset")


def write(
    constraint: Constraint | None, chat: Chat | None, field: str, format: AnswerFormat | None, place: Place
) -> str:
    """`format` is that of a chat's answer, and `place` is where the prompt leaves the model in it."""
    rules, text, calls = Rules(format.special if format else {}, field), "", ""
    if constraint is not None:
        rules.grammars += _answer(constraint, field)
        text = "SPACE? @answer SPACE?" if isinstance(constraint, JsonSchema) else "@answer"
    if chat is None or format is None:
        return rules.finish(text)
    if chat.tools:
        free = constraint is None and not chat.require_tool_call  # only its tools constrain it
        allowed = {
            tool.name: {"type": "object"} if free and not tool.strict else _arguments(index, tool)
            for index, tool in enumerate(chat.tools)
            if chat.allows(tool)
        }
        calls = structure.calls(rules, format, allowed, chat.single_tool_call, free)
        text = structure.free_text(format) if free else text
    return rules.finish(structure.answer(rules, format, place, text, calls))


def _arguments(index: int, tool: Tool) -> dict[str, Any]:
    schema = tools.parameters(index, tool) | {"type": "object"}
    if not schema.get("properties") and schema.keys() <= {"type", "properties", "required"}:
        schema["additionalProperties"] = bool(schema.get("required"))  # It takes no arguments.
    return schema


def _answer(constraint: Constraint, field: str) -> list[dict[str, Any]]:
    match constraint:
        case JsonSchema(text):
            return schemas.grammars("answer", read_object(field, text), field)
        case Regex(text):
            if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it
                raise invalid(field, "ends in a lone backslash")
            # Whoever writes \d means 0 to 9, and not every script's digits.
            lark = f"start: /{llguidance.regex_to_lark(text, 'd')}/"
        case Choices(options):
            lark = f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, options))}"
        case LarkGrammar(text):
            lark = text.removeprefix("\ufeff")
    return [{"name": "answer", "lark_grammar": lark}]
