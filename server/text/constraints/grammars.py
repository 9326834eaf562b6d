"""Checks a query's constraint, and writes it and any enforced tool calls as one llguidance grammar."""

import json
from typing import Any

import llguidance

from ... import limits
from ...errors import FieldPath, invalid
from ..conversation import Chat, Tool
from ..json_text import SPACE, read_object
from ..tools import inputs
from ..tools.support import ToolSupport
from . import schemas
from .kinds import Choices, Constraint, JsonSchema, LarkGrammar, Regex

_KINDS = {
    JsonSchema: ("constraint.json_schema", limits.SCHEMA_BYTES),
    Regex: ("constraint.regex", limits.REGEX_BYTES),
    Choices: ("constraint.choices", limits.SCHEMA_BYTES),
    LarkGrammar: ("constraint.lark_grammar", limits.LARK_BYTES),
}
# Forcing would run the tokenizer, which is Python here, on the scheduler thread. Without it, the model
# chooses how the fixed parts of an answer are cut into tokens.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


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


def write(constraint: Constraint | None, chat: Chat | None, field: str, support: ToolSupport | None) -> str:
    """Each schema is a grammar of its own, so that its `$ref`s stay its own."""
    parts: list[dict[str, Any]] = []
    starts, rules = [], ""
    space = f"SPACE: /{SPACE}/\n" if isinstance(constraint, JsonSchema) else ""
    if constraint is not None:
        parts += _answer(constraint, field)
        starts.append("SPACE? @answer SPACE?" if space else "@answer")
    if chat is not None and chat.tools:
        assert support is not None
        free = constraint is None and not chat.require_tool_call  # only its strict tools constrain it
        symbols = {}
        for index, tool in enumerate(chat.tools):
            if chat.allows(tool):
                schema = {"type": "object"} if free and not tool.strict else _arguments(index, tool)
                parts += schemas.grammars(f"tool_{index}", schema, field)
                symbols[tool.name] = f"@tool_{index}"
        several = not chat.single_tool_call
        rules = _call_rules(support, symbols, several, free)
        starts += ["calls", "TEXT"] if free else ["SPACE? calls" if space else "calls"]
    top = {"lark_grammar": f"{_OPTIONS}start: {' | '.join(starts)}\n{space}{rules}"}
    return json.dumps({"grammars": [top, *parts]})


def _arguments(index: int, tool: Tool) -> dict[str, Any]:
    schema = inputs.parameters(index, tool) | {"type": "object"}
    if not schema.get("properties") and schema.keys() <= {"type", "properties", "required"}:
        schema["additionalProperties"] = bool(schema.get("required"))  # It takes no arguments.
    return schema


def _call_rules(support: ToolSupport, symbols: dict[str, str], several: bool, free: bool) -> str:
    """Defines `calls`. If `free`, any TEXT may come before the marker that opens one."""
    format, special = support.require_format(), support.special_markers
    markers = {m: f"<[{special[m]}]>" if m in special else json.dumps(m) for m in format.markers}
    if not free:
        return format.grammar(symbols, several, markers)
    first = format.markers[0]
    # Calls are found in text, so a special marker opens one even when it is spelt out in ordinary tokens.
    opening = f"opening: spelt | TEXT? {markers[first]}\n" if first in special else "opening: spelt\n"
    rules = format.grammar(symbols, several, markers | {first: "opening"})
    return f"{rules}{opening}spelt[lazy]: TEXT {json.dumps(first)}\nTEXT: /{format.text}/\n"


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
