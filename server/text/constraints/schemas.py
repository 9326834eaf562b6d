"""Writes a JSON Schema as llguidance grammars, and closes the gaps between its meaning and theirs."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from ...errors import invalid
from ..json_text import SPACE, SPACED_LARK
from ..schema_branches import resolve
from . import objects, subschemas
from .objects import Schema, TooIntricateError

# Whether only one branch of a `oneOf` fits is left to validation.
_COMMON = {"whitespace_pattern": SPACE, "coerce_one_of": True}
# A model that is denied the space or the escape that it wants writes another value instead.
_OPTIONS = _COMMON | {"json_allow_general_unicode_escapes": True}
_WITHOUT_ESCAPES = _COMMON | {"json_allowed_escapes": 'nrbtf\\"'}
_PLAIN_KEY = r"^[^\x00-\x1f\x7f]*$"
# A character that JSON can only write with \u, as json.dumps or a pattern spells it.
_CONTROL = re.compile(r"\\(u00|x)(0[0-7be-f]|1[0-9a-f]|7f)", re.IGNORECASE)
_CHARACTER_CLASS = re.compile(r"(?<!\\)\[.*?\]")

_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_ANNOTATIONS = ("title", "description", "default", "examples")
# Each value has its own copy of the definitions that it uses, which takes time. These bound the total.
_GROWTH, _SPARE_BYTES = 32, 128 << 10

# llguidance's formats let through 29 February of any year, the year 0000 and second 60, which parsers refuse.
# These only add to the formats' own patterns, which check each digit and the lengths of the months.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-(0[^2]-..|1.-..|02-([01].|2[0-8]))|(..{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "..:..:[0-5]"
_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}


def grammars(name: str, schema: Schema, field: str) -> list[dict[str, Any]]:
    """Returns the grammar `name`, and those that it refers to.

    Takes a loose schema, and changes it in place. Whatever is malformed is left for llguidance to refuse.
    """
    nodes = list(subschemas.nodes(schema))
    for node in nodes:
        _narrow(node)
    escapes = not any(map(_hinders_escapes, nodes))
    if not escapes and any(map(_needs_escape, nodes)):
        raise invalid(field, "cannot be enforced: it has both patternProperties and a control character")
    # This replaces any options of the caller's, some of which would let keywords go unenforced.
    options = {"x-guidance": _OPTIONS if escapes else _WITHOUT_ESCAPES}

    def write(name: str, schema: Schema) -> dict[str, Any]:
        if escapes:
            for node in subschemas.nodes(schema):
                _keep_keys_plain(node)
        return {"name": name, "json_schema": schema | options}

    try:
        lark, values = _in_any_order(name, schema, nodes)
    except TooIntricateError:
        return [write(name, schema)]
    return [{"name": name, "lark_grammar": lark}, *(write(*value) for value in values.items())]


def _narrow(node: Schema) -> None:
    format, others = node.get("format"), node.get("allOf", [])
    if isinstance(format, str) and format in _PATTERNS and isinstance(others, list):
        node["allOf"] = [*others, {"pattern": _PATTERNS[format]}]
    for keyword, sign in _INWARDS.items():  # llguidance reads every number as a double.
        bound = node.get(keyword)
        if (
            isinstance(bound, int)
            and 0 < abs(bound) <= 2**64
            and (float(bound) != bound or bound == -(2**63))
        ):
            node[keyword] = int(math.nextafter(bound, sign * math.inf))


def _keep_keys_plain(node: Schema) -> None:
    """llguidance lets a further key have \\u escapes, with which it could spell a listed key and evade its
    schema. A key that fits a pattern has none.
    """
    further = node.get("additionalProperties", True)
    if further is not False and (node.get("properties") or node.get("required")):
        node |= {"patternProperties": {_PLAIN_KEY: further}, "additionalProperties": False}


def _hinders_escapes(node: Schema) -> bool:
    """Whether `_keep_keys_plain` would clash with this, so that the schema must do without \\u altogether."""
    return bool(node.get("patternProperties")) or "/additionalProperties" in str(node.get("$ref"))


def _needs_escape(node: Schema) -> bool:
    """Where it may not escape a control character, llguidance leaves it out."""
    pattern = _CHARACTER_CLASS.sub("", str(node.get("pattern")))
    return bool(_CONTROL.search(json.dumps([node.get("const"), node.get("enum"), pattern])))


def _in_any_order(name: str, schema: Schema, nodes: list[Schema]) -> tuple[str, dict[str, Schema]]:
    """Returns Lark for the outermost object, and the schema of each grammar that it names for a value."""
    if any("$id" in node for node in nodes if node is not schema) and any("$ref" in node for node in nodes):
        raise TooIntricateError  # A reference may mean something else under each id.
    shapes, others = objects.shapes(schema, lambda reference: _resolve(schema, reference))
    if not any(shape.optional for shape in shapes):
        raise TooIntricateError
    size = len(json.dumps(schema))
    room = min(_GROWTH * size, 3 * size + _SPARE_BYTES)
    names: dict[str, str] = {}  # by the value's schema, as text
    documents: dict[str, Schema] = {}

    def dump(value: Any) -> str:
        nonlocal room
        if (room := room - len(text := json.dumps(value))) < 0:
            raise TooIntricateError
        return text

    def symbol(value: list[Any]) -> str:
        parts = [_without(part, _ANNOTATIONS) for part in value if part is not True]
        if (text := dump({"allOf": parts} if parts else {})) not in names:
            names[text] = f"{name}_value_{len(names)}"
            documents[names[text]] = stand_alone(json.loads(text), schema, dump)
        return f"@{names[text]}"

    rules = {f"object_{n}": objects.rules(f"object_{n}", shape, symbol) for n, shape in enumerate(shapes)}
    starts = [*rules, *(symbol([other]) for other in others)]
    return f"{SPACED_LARK}start: {' | '.join(starts)}\n{''.join(rules.values())}", documents


def stand_alone(value: Schema, schema: Schema, dump: Callable[[Any], str]) -> Schema:
    """Gives a part of a schema its own copy of all that it refers to."""
    names: dict[str, str] = {}
    definitions, pending = {}, [value]
    while pending:
        for node in subschemas.nodes(pending.pop()):
            if "$ref" in node:
                target = _resolve(schema, reference := node["$ref"])
                if reference not in names:
                    name = names[reference] = str(len(names))
                    definitions[name] = json.loads(dump(_without(target, ("$defs", "definitions", "$id"))))
                    pending.append(definitions[name])
                node["$ref"] = f"#/$defs/{names[reference]}"
    dialect = {"$schema": json.loads(dump(schema["$schema"]))} if "$schema" in schema else {}
    return value | dialect | {"$defs": definitions}


def _resolve(schema: Schema, reference: Any) -> Any:
    if (target := resolve(schema, reference)) is None:
        raise TooIntricateError
    return target


def _without(node: Any, keywords: tuple[str, ...]) -> Any:
    return {k: v for k, v in node.items() if k not in keywords} if isinstance(node, dict) else node
