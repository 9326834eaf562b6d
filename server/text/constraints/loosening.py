"""Takes out of a JSON Schema what no grammar can express, and keeps as much of its meaning as one can.

Every answer that a caller could want still fits the loose schema. The finished answer is validated against
the exact one.
"""

import json
import math
import re
from decimal import Decimal
from itertools import pairwise
from typing import Any

from ..schema_branches import Branch, resolve, type_of
from . import patterns, subschemas
from .objects import Schema

_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BEYOND_GRAMMARS = (
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_EXACT_INTEGERS = 2**53  # llguidance reads every number as a double
_LARGEST_DIVISOR = 100_000  # without its decimal point. An automaton needs a state for each remainder.
_COPIED_BYTES = 64 << 10  # of keys and their patterns, which many maps may refer to
_LITERAL_START = re.compile(r"\^((?:[\w-](?![?*{]))*)[^|]*")


def normalize(schema: Schema) -> None:
    """Gives the dialects that libraries write one spelling, with the same meaning."""
    for part in subschemas.parts(schema):
        node = part.node
        if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
            del node["format"]  # an annotation
        if isinstance(node.get("pattern"), str):
            node["pattern"] = patterns.respelt(node["pattern"])
        if isinstance(node.get("patternProperties"), dict):
            node["patternProperties"] = {patterns.respelt(p): s for p, s in node["patternProperties"].items()}
        for exclusive, inclusive in _BOUNDS.items():
            if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
                node[exclusive] = node.pop(inclusive)
        if node.get("not") == {} and part.parent is not None:  # zod's `never`
            part.parent.node[part.key] = False


def loosen(schema: Schema) -> bool:
    """Changes a normalized schema in place. Returns whether it may now allow more."""
    loosened, room = False, _COPIED_BYTES
    nodes = list(subschemas.nodes(schema))
    for node in nodes:  # These first, as they read other parts.
        if (names := node.pop("propertyNames", True)) not in (True, {}, {"type": "string"}):
            loosened, plain = True, _plain(names, schema)
            if room > 0 and (room := room - len(json.dumps([plain.values, plain.all("pattern", str)]))) > 0:
                _name_keys(node, plain)
        if node.get("uniqueItems") is True and (values := _plain(node.get("items"), schema).values):
            node.setdefault("maxItems", len(values))
    for node in nodes:
        for keyword in _inexpressible(node, outermost=node is schema):
            del node[keyword]
            loosened = True
        loosened |= _loosen_values(node) | _loosen_patterns(node) | _loosen_union(node)
    return loosened


def _inexpressible(node: Schema, outermost: bool) -> list[str]:
    found = [keyword for keyword in _BEYOND_GRAMMARS if keyword in node]
    for keyword in (*_BOUNDS, *_BOUNDS.values()):
        bound = node.get(keyword)
        exact = isinstance(bound, int) and node.get("type") == "integer" and -(2**63) <= bound <= 2**64
        if isinstance(bound, int | float) and bound and not exact and not 1e-20 <= abs(bound) < 9e18:
            found.append(keyword)
    divisor = node.get("multipleOf", 1)
    if type(divisor) in (int, float) and 0 < divisor < math.inf:
        digits = format(Decimal(str(divisor)), "f").replace(".", "")
        if Decimal(digits) > _LARGEST_DIVISOR:
            found.append("multipleOf")

    listed, required = node.get("properties", {}), node.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list):
        optional = not listed.keys() <= set(map(str, required))
        if "maxProperties" in node and optional:
            found.append("maxProperties")
        # No grammar can keep two further keys distinct.
        most = (1 if outermost else 0) if optional else len(required) + 1
        if isinstance(node.get("minProperties"), int | float) and node["minProperties"] > most:
            found.append("minProperties")
    return found


def _loosen_values(node: Schema) -> bool:
    """A listed integer that would be rounded leaves only its type."""
    values, large = Branch([node]).values, []

    def note(digits: str) -> None:
        large.append(abs(int(digits)) > _EXACT_INTEGERS)

    if values is None:
        return False
    json.loads(json.dumps([node.get("const"), node.get("enum")]), parse_int=note)
    if any(large):
        node.pop("const", None)
        node.pop("enum", None)
        node.setdefault("type", sorted(set(map(type_of, values))))
    return any(large)


def _name_keys(node: Schema, names: Branch) -> None:
    """A map whose keys are an enum's, or fit a pattern, gets those keys. As a pattern, they have no order."""
    if node.get("properties") or node.get("patternProperties") or "additionalProperties" not in node:
        return
    if names.values is not None:
        keys = [key for key in names.values if isinstance(key, str)]
        found = [f"^(?:{'|'.join(map(re.escape, keys))})$"] if keys and "".join(keys).isprintable() else []
        node.setdefault("maxProperties", len(keys))
    else:
        found = names.all("pattern", str)
    if found:
        node |= {"patternProperties": {found[0]: node["additionalProperties"]}, "additionalProperties": False}


def _plain(node: Any, root: Schema) -> Branch:
    """A schema, and the one that it refers to."""
    target = resolve(root, node.get("$ref")) if isinstance(node, dict) else None
    return Branch([each for each in (node, target) if isinstance(each, dict)])


def _loosen_patterns(node: Schema) -> bool:
    before = [node.get("pattern"), node.get("patternProperties")]
    if isinstance(node.get("pattern"), str):
        node["pattern"] = patterns.regular(node["pattern"])
    by_pattern = node.get("patternProperties")
    if isinstance(by_pattern, dict) and not _expressible(list(by_pattern)):
        either = "|".join(f"(?:{patterns.regular(pattern)})" for pattern in by_pattern)
        values = [*by_pattern.values(), node.get("additionalProperties", True)]
        node["patternProperties"] = {either: {"anyOf": values}}
    return before != [node.get("pattern"), node.get("patternProperties")]


def _expressible(key_patterns: list[str]) -> bool:
    """llguidance refuses two that one key could match."""
    starts = sorted(found[1] if (found := _LITERAL_START.fullmatch(p)) else "" for p in key_patterns)
    overlap = any(second.startswith(first) for first, second in pairwise(starts))
    return not overlap and all(patterns.regular(pattern) == pattern for pattern in key_patterns)


def _loosen_union(node: Schema) -> bool:
    """The grammar reads `oneOf` as `anyOf`. pydantic needs a union's tag, even one that has a default."""
    match node:
        case {"oneOf": list(options), "discriminator": {"propertyName": str(tag)}}:
            for option in options:
                if isinstance(option, dict) and isinstance(required := option.get("required", []), list):
                    option["required"] = required if tag in required else [*required, tag]
    return "oneOf" in node
