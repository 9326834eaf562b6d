"""Visits every part of a JSON Schema."""

from collections.abc import Iterator
from typing import Any, NamedTuple

_HOLD_DATA = ("const", "enum", "default", "example", "examples", "dependentRequired", "discriminator")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")


class Part(NamedTuple):
    node: Any
    parent: "Part | None" = None
    key: str | int = ""

    @property
    def path(self) -> list[str | int]:
        steps, part = [], self
        while part.parent is not None:
            steps.append(part.key)
            part = part.parent
        return steps[::-1]


def parts(schema: Any) -> Iterator[Part]:
    """Each object that is a schema, before those inside it. What is added to one is not visited."""
    pending = [Part(schema)]
    while pending:
        part = pending.pop()
        if isinstance(part.node, list):
            pending += (Part(value, part, index) for index, value in enumerate(part.node))
        elif isinstance(part.node, dict):
            for keyword, value in part.node.items():
                inner = Part(value, part, keyword)
                if keyword in _HOLD_NAMES and isinstance(value, dict):
                    pending += (Part(named, inner, name) for name, named in value.items())
                elif keyword not in _HOLD_DATA:
                    pending.append(inner)
            yield part


def nodes(schema: Any) -> Iterator[dict[str, Any]]:
    return (part.node for part in parts(schema))
