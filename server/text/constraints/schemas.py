"""Closes the gaps between what a JSON Schema means and what llguidance would enforce of it."""

from collections.abc import Iterator
from typing import Any

from ...errors import invalid

# No \u escapes: with them, a further key could spell a listed one and evade its schema.
_OPTIONS = {"whitespace_flexible": False, "json_allowed_escapes": 'nrbtf\\"'}

# llguidance's formats let through 29 February of any year, the year 0000 and second 60, which parsers refuse.
# These only add to the formats' own patterns, which check each digit and the lengths of the months.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-(0[^2]-..|1.-..|02-([01].|2[0-8]))|(..{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "..:..:[0-5]"
_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}

_HOLD_DATA = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")


def grammar(schema: dict[str, Any], field: str) -> dict[str, Any]:
    """Changes the schema in place. Whatever is malformed is left for llguidance to refuse."""
    for node in _subschemas(schema):
        format, others = node.get("format"), node.get("allOf", [])
        if isinstance(format, str) and format in _PATTERNS and isinstance(others, list):
            node["allOf"] = [*others, {"pattern": _PATTERNS[format]}]
        least, required = node.get("minProperties"), node.get("required", [])
        # No grammar can keep two further keys distinct.
        if isinstance(least, int | float) and isinstance(required, list) and least > len(required) + 1:
            raise invalid(field, "cannot be enforced: minProperties may exceed the required keys only by one")
    # This replaces any options of the caller's, some of which would let keywords go unenforced.
    return {"json_schema": schema | {"x-guidance": _OPTIONS}}


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            for keyword, value in node.items():
                if keyword in _HOLD_NAMES and isinstance(value, dict):
                    pending += value.values()
                elif keyword not in _HOLD_DATA:
                    pending.append(value)
            yield node
