"""What a JSON Schema says of a value's type and parts, for formats that do not write arguments as JSON."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_STEPS = 256  # through references and unions, which may loop or multiply


@dataclass
class Branch:
    """One way to fit a schema: by fitting all of these, whose references and unions are already followed."""

    schemas: list[dict[str, Any]]

    def all(self, keyword: str, kind: type | tuple[type, ...]) -> list[Any]:
        return [schema[keyword] for schema in self.schemas if isinstance(schema.get(keyword), kind)]

    @property
    def values(self) -> list[Any] | None:
        """The only values that it allows, if it lists them."""
        lists = [[schema["const"]] for schema in self.schemas if "const" in schema] + self.all("enum", list)
        return min(lists, key=len, default=None)

    @property
    def types(self) -> list[str]:
        lists = [[name] for name in self.all("type", str)] + self.all("type", list)
        if self.values is not None:
            lists.append(list(map(type_of, self.values)))
        return [
            kind
            for kind in (*_TYPES.values(), "null")
            if all(kind in names or (kind == "integer" and "number" in names) for names in lists)
        ]

    def member(self, key: str | None) -> list[Any]:
        """The schemas of this key's value. None stands for a key that is not listed."""
        found = []
        for schema in self.schemas:
            listed = schema.get("properties")
            if isinstance(listed, dict) and key in listed:
                found.append(listed[key])
            elif "additionalProperties" in schema:
                found.append(schema["additionalProperties"])
        return found


def branches(schemas: Sequence[Any], root: Any) -> list[Branch]:
    """The ways to fit all these parts of `root`. What is malformed or too intricate allows more."""
    steps = iter(range(_STEPS))

    def product(factors: list[list[list[Any]]]) -> list[list[Any]]:
        ways = list(itertools.islice(itertools.product(*factors), _STEPS))
        return [[]] if len(ways) == _STEPS else [list(itertools.chain(*way))[:_STEPS] for way in ways]

    def expand(node: Any) -> list[list[Any]]:
        if node is False:
            return []
        if not isinstance(node, dict) or next(steps, None) is None:
            return [[]]
        own = Branch([node])
        factors = [[[node]], *(expand(resolve(root, reference)) for reference in own.all("$ref", str))]
        factors += [expand(part) for parts in own.all("allOf", list) for part in parts]
        for options in own.all("anyOf", list) + own.all("oneOf", list):
            factors.append([way for option in options for way in expand(option)])
        return product(factors)

    return [Branch(way) for way in product(list(map(expand, schemas)))]


def resolve(root: Any, reference: Any) -> Any:
    """Follows a plain pointer, such as `#/$defs/Name`. None, for any other reference."""
    if isinstance(reference, str) and (steps := unquote(reference).split("/"))[0] == "#":
        with suppress(LookupError, TypeError, ValueError):
            for step in steps[1:]:
                root = root[
                    int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")
                ]
            return root
    return None


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "null")
