"""Writes the outermost object of a schema as Lark rules, in which an optional key may come at any point.

llguidance keeps every key in the schema's order, so a model that writes one early has lost all the optional
keys before it. Here only the required keys have an order. Each value is still llguidance's to enforce.
"""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# The keywords that bear on an object, and that these rules do not express.
_OTHER_KEYWORDS = frozenset(
    {"const", "enum", "patternProperties", "propertyNames", "maxProperties", "unevaluatedProperties"}
    | {"not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"$dynamicRef", "$recursiveRef"}
)
_STEPS = 256  # through references and branches, which may loop or multiply
_PLACES = 1 << 14  # for a key in one schema of one branch
_BITS = 64  # in a rule's parameter. Optional keys beyond them could repeat, as further keys can.
_REQUIRED_KEYS = 512  # Each holds three rules open until the end, and llguidance allows 2,000.
# Each key has one spelling, so that a further key cannot pose as a listed one.
_ANY_KEY = r'/"([^"\\\x00-\x1f\x7f]|\\["\\])*"/'


class TooIntricateError(Exception):
    """The schema is left to llguidance, which keeps its order, or says what is wrong with it."""


@dataclass
class Shape:
    """One branch of a schema. Each value has all the schemas that it must fit."""

    required: dict[str, list[Any]]
    optional: dict[str, list[Any]]
    further: list[Any]
    may_be_empty: bool


def shapes(schema: Schema, resolve: Callable[[Any], Any]) -> tuple[list[Shape], list[Schema]]:
    """Returns the objects that a schema allows, and schemas for what else it does."""
    steps = iter(range(_STEPS))

    def branches(node: Any) -> list[list[Schema]]:
        """Any one branch must hold, and all the plain schemas in it."""
        if next(steps, None) is None or not isinstance(node, dict) or _OTHER_KEYWORDS & node.keys():
            raise TooIntricateError
        joined = ("$ref", "allOf", "anyOf", "oneOf")
        factors = [[[{keyword: value for keyword, value in node.items() if keyword not in joined}]]]
        if "$ref" in node:
            factors.append(branches(resolve(node["$ref"])))
        factors += map(branches, _get(node, "allOf", []))
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                factors.append([branch for option in _get(node, keyword, []) for branch in branches(option)])
        products = list(itertools.islice(itertools.product(*factors), _STEPS))
        if len(products) == _STEPS:
            raise TooIntricateError
        return [[plain for part in product for plain in part] for product in products]

    objects, others, room = [], [], _PLACES
    for branch in branches(schema):
        keys = sum(len(_get(plain, "properties", {})) + len(_get(plain, "required", [])) for plain in branch)
        if (room := room - len(branch) * keys) < 0:
            raise TooIntricateError
        types = [kind for kind in _TYPES if all(_allows(plain, kind) for plain in branch)]
        if "object" in types:
            shape = _shape(branch)
            if not any(False in value for value in shape.required.values()):
                objects.append(shape)
            types.remove("object")
        if types:
            others.append({"allOf": [{"type": types}, *map(_without_members, branch)]})
    return objects, others


def _get(node: Schema, keyword: str, default: Any) -> Any:
    if not isinstance(value := node.get(keyword, default), type(default)):
        raise TooIntricateError
    return value


def _allows(plain: Schema, kind: str) -> bool:
    types = plain.get("type", list(_TYPES))
    types = types if isinstance(types, list) else [types]
    if not all(name in _TYPES for name in types):
        raise TooIntricateError
    return kind in types or (kind == "integer" and "number" in types)


def _without_members(plain: Schema) -> Schema:
    members = ("properties", "required", "additionalProperties", "$defs", "definitions", "$id", "id")
    return {keyword: value for keyword, value in plain.items() if keyword not in members}


def _shape(branch: list[Schema]) -> Shape:
    required = [key for plain in branch for key in _get(plain, "required", [])]
    least = max(_get(plain, "minProperties", 0) for plain in branch)
    if not all(isinstance(key, str) for key in required) or least > max(1, len(set(required))):
        raise TooIntricateError
    listed = [_get(plain, "properties", {}) for plain in branch]
    further = [plain.get("additionalProperties", True) for plain in branch]
    values = {
        key: [own.get(key, other) for own, other in zip(listed, further, strict=True)]
        for key in itertools.chain(*listed, required)
    }
    wanted = set(required)
    return Shape(
        required={key: value for key, value in values.items() if key in wanted},
        optional={key: value for key, value in values.items() if key not in wanted},
        further=further,
        may_be_empty=not required and not least,
    )


def rules(name: str, shape: Shape, symbol: Callable[[list[Any]], str]) -> str:
    """Defines the rule `name`, given the symbol for each value.

    The rules' parameter counts the required keys that are written, and then has a bit for each optional one.
    Further keys wait for the required ones, or a model that has not seen the schema might write nothing else.
    """

    def member(key: str, value: list[Any]) -> str:
        return f'{_literal(key)} ":" {symbol(value)}'

    required = [member(key, value) for key, value in shape.required.items()]
    optional = [member(key, value) for key, value in shape.optional.items() if False not in value]
    if not (required or optional) or len(required) > _REQUIRED_KEYS:
        raise TooIntricateError
    width = len(required).bit_length() or 1
    count, after = f"[0:{width}]", f"{name}_after"
    if_complete = f"%if eq({count}, {len(required)})"

    listed = [f"{text} {after}::incr({count}) %if eq({count}, {n})" for n, text in enumerate(required)]
    for bit, text in enumerate(optional, start=width):
        once = f"set_bit({bit}) %if bit_clear({bit})"
        listed.append(f"{text} {after}::{once if bit < _BITS else '_'}")
    # A comma must leave a member to write.
    full = len(required) | ((1 << len(optional)) - 1) << width
    if_any_left = f"%if ne(_, {full:#x})" if width + len(optional) <= _BITS else ""

    starts = [f'"{{" {name}_listed::0'] + ['"{" "}"'] * shape.may_be_empty
    afters = [f"{name}_rest::_"]
    lines = [
        f"{name}_listed::_ : {' | '.join(listed)}",
        f'{name}_rest::_ : "," {name}_listed::_ {if_any_left} | "}}" {if_complete}',
    ]
    if False not in shape.further:
        taken = " | ".join(map(_literal, [*shape.required, *shape.optional]))
        further = f'{name.upper()}_KEY ":" {symbol(shape.further)}'
        lines.append(f"{name.upper()}_KEY: {_ANY_KEY} & ~({taken})")
        lines.append(f'{name}_further: {further} ("," {further})*')
        afters.append(f'"," {name}_further {name}_rest::_ {if_complete}')
        if not required:
            starts.append(f'"{{" {name}_further {name}_rest::0')
    return "\n".join([f"{name}: {' | '.join(starts)}", f"{after}::_ : {' | '.join(afters)}", *lines, ""])


def _literal(key: str) -> str:
    return json.dumps(json.dumps(key, ensure_ascii=False))
