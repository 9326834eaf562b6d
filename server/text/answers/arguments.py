"""A call's arguments as JSON text, from and to the other ways in which formats spell them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .. import schema_branches
from ..conversation import Tool
from ..json_text import refuse_constant
from .formats import CallFormat, Quoted, Tagged

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Some templates write these.
_PUNCTUATION = re.compile(r"[\s{:,]?\s*[:,]?\s*")
# Only its kind is asked of a number, and Python refuses to convert a very long one.
_decoder = json.JSONDecoder(parse_int=lambda _: 0, parse_constant=refuse_constant)


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def load(text: str) -> Any:
    try:
        return _decoder.decode(text)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def split_call(text: str) -> tuple[str, str]:
    """The name in a valid JSON object, and the text of the arguments beside it."""
    members, at = {}, 0
    while text[at := _skip(text, at)] != "}":
        key, at = _decoder.raw_decode(text, at)
        value, end = _decoder.raw_decode(text, at := _skip(text, at))
        members[key], at = value if isinstance(value, str) else text[at:end], end
    name, arguments = members.get("name"), members.get("arguments", members.get("parameters"))
    if arguments is None and members.keys() <= {"name", "id", "type"}:
        arguments = "{}"
    if name is None or arguments is None or not isinstance(load(arguments), dict):
        raise ValueError("it is not a call")
    return name, arguments.encode().decode()  # An escape in a string of JSON can spell half a character.


def _skip(text: str, at: int) -> int:
    match = _PUNCTUATION.match(text, at)
    return match.end() if match else at


def typed(values: Mapping[str, str], tool: Tool | None) -> str:
    """Bare values as a JSON object. Each is a string, unless it reads as another type of its schema."""
    root = json.loads(tool.parameters_json_schema.removeprefix("\ufeff") or "{}") if tool else {}
    objects = schema_branches.branches([root], root)
    members = []
    for key, text in values.items():
        options = [
            b for whole in objects if (own := whole.member(key)) for b in schema_branches.branches(own, root)
        ]
        members.append(f"{dump(key)}: {_typed_value(text, options or [schema_branches.Branch([])])}")
    return "{" + ", ".join(members) + "}"


def _typed_value(text: str, options: list[schema_branches.Branch]) -> str:
    if not any(text in (option.values or ()) for option in options):
        word = PYTHON_WORDS.get(text.strip(), text.strip())
        with suppress(ValueError):
            kind = schema_branches.type_of(load(word))
            if kind != "string" and any(kind in option.types for option in options):
                return word
    return dump(text)


def write_calls(format: CallFormat, calls: list[tuple[str, dict[str, Any]]]) -> str:
    """One turn's calls, by their names and arguments, as the model would write them."""

    def write(index: int, name: str, arguments: dict[str, Any]) -> str:
        fields = {
            "id": str(index),
            "name": name,
            "arguments": spell(arguments, format.arguments),
            "object": dump({"name": name, format.arguments_key: arguments}),
        }
        return format.forms[0].format_map(fields)

    written = format.separator.join(write(index, *call) for index, call in enumerate(calls))
    return f"{format.opening}{written}{format.closing}"


def spell(value: Any, spelling: Tagged | Quoted | None) -> str:
    match spelling, value:
        case Tagged(opening, closing, padding), _:
            texts = {key: item if isinstance(item, str) else dump(item) for key, item in value.items()}
            return "\n".join(
                f"{opening.format(key=k)}{padding}{v}{padding}{closing}" for k, v in texts.items()
            )
        case Quoted(quote), str():
            return f"{quote}{value}{quote}"
        case Quoted(), dict():
            return "{" + ",".join(f"{key}:{spell(item, spelling)}" for key, item in value.items()) + "}"
        case Quoted(), list():
            return "[" + ",".join(spell(item, spelling) for item in value) + "]"
    return dump(value)
