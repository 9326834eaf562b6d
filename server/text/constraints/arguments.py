"""Lark rules for a tool's arguments, in the formats that do not write them as JSON.

llguidance reads only JSON from a schema, so these rules follow the schema themselves. Keys come in any order,
as some models sort them. What they leave out is left to the validation of the finished answer.
"""

import json
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import llguidance

from ...errors import invalid
from ..answers.arguments import PYTHON_WORDS, dump, spell
from ..answers.formats import Quoted, Tagged
from ..answers.markup import GAP, KEY
from ..schema_branches import Branch, branches
from . import schemas
from .lark import ANY_TEXT, Rules
from .objects import TooIntricateError

_BITS = 64  # in a rule's parameter. Keys beyond them could repeat.
_BARE_KEY = r"/[\w$@][\w$@. -]{0,255}/"
_WORDS = {"boolean": ["true", "false"], "null": ["null"]}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def arguments_rule(rules: Rules, spelling: Tagged | Quoted | None, schema: dict[str, Any]) -> str:
    match spelling:
        case Tagged():
            return _TaggedRules(rules, spelling, schema).whole()
        case Quoted():
            return _QuotedRules(rules, spelling, schema).whole()
    return rules.json(schema)


class _TaggedRules:
    def __init__(self, rules: Rules, tags: Tagged, root: dict[str, Any]) -> None:
        self._rules, self._tags, self._root = rules, tags, root

    def whole(self) -> str:
        objects = [branch for branch in branches([self._root], self._root) if "object" in branch.types]
        return _any_of(self._rules, [self._object(branch) for branch in objects])

    def _object(self, branch: Branch) -> str:
        rules, tags = self._rules, self._tags
        if branch.values is not None:
            return _any_of(
                rules, [rules.literal(spell(v, tags)) or '""' for v in branch.values if isinstance(v, dict)]
            )

        def member(key: str, value: Sequence[Any]) -> str:
            padding = json.dumps(tags.padding) if tags.padding else ""
            return f"{rules.markup(GAP + tags.opening, key)} {padding} {self._value(value)}"

        return _members(rules, branch, self._root, member, f"/{KEY}/", separator="")

    def _value(self, value: Sequence[Any]) -> str:
        rules, tags = self._rules, self._tags
        padding = json.dumps(tags.padding) if tags.padding else ""
        options, words, as_json = [], [], set[str]()
        for branch in branches(value, self._root):
            if branch.values is not None:
                words += [
                    (item, "") if isinstance(item, str) else (dump(item), "word") for item in branch.values
                ]
                continue
            words += [(word, "word") for kind in branch.types for word in _WORDS.get(kind, ())]
            as_json.update(set(branch.types) - {"string", *_WORDS})
            if "string" in branch.types:
                if (text := _string(branch)) == ANY_TEXT:  # It covers every other value too.
                    return rules.until(ANY_TEXT, tags.closing)
                options.append(rules.until(f"({text}) {padding}", tags.closing))
        texts = [text for text, _ in words] + [
            own for own, word in PYTHON_WORDS.items() if (word, "word") in words
        ]
        if texts:
            options.append(rules.until(f"({' | '.join(map(json.dumps, texts))}) {padding}", tags.closing))
        if as_json:
            options.append(f"{self._json(value, sorted(as_json))} {rules.markup(GAP + tags.closing)}")
        return _any_of(rules, options)

    def _json(self, value: Sequence[Any], types: list[str]) -> str:
        def charged(part: Any) -> str:
            self._rules.spend(len(text := json.dumps(part)))
            return text

        schema: dict[str, Any] = {"type": types}
        with suppress(TooIntricateError):
            schema = schemas.stand_alone(
                json.loads(charged({"allOf": [schema, *value]})), self._root, charged
            )
        return self._rules.json(schema)


class _QuotedRules:
    def __init__(self, rules: Rules, quoted: Quoted, root: dict[str, Any]) -> None:
        self._rules, self._quoted, self._root = rules, quoted, root
        self._quote = rules.literal(quoted.quote)
        self._names: dict[tuple[int, ...], str] = {}  # by the parts of the root that a value must fit
        self._pending: deque[tuple[str, Sequence[Any]]] = deque()

    def whole(self) -> str:
        name = self._value([self._root])
        while self._pending:
            own, value = self._pending.popleft()
            options = [option for branch in branches(value, self._root) for option in self._options(branch)]
            self._rules.add(own, _any_of(self._rules, options))
        return name

    def _value(self, value: Sequence[Any]) -> str:
        if (key := tuple(sorted({id(part) for part in value}))) not in self._names:
            self._names[key] = self._rules.new_name()
            self._pending.append((self._names[key], value))
        return self._names[key]

    def _options(self, branch: Branch) -> list[str]:
        rules, quote, types = self._rules, self._quote, branch.types
        if branch.values is not None:
            texts = [spell(item, self._quoted).split(self._quoted.quote) for item in branch.values]
            return [f" {quote} ".join(json.dumps(part) if part else "" for part in parts) for parts in texts]
        options = [json.dumps(word) for kind in types for word in _WORDS.get(kind, ())]
        if "string" in types:
            options.append(f"{quote} {rules.until(_string(branch), self._quoted.quote)}")
        if "integer" in types:
            bounds = [{keyword: bound} for keyword in _BOUNDS for bound in branch.all(keyword, (int, float))]
            options.append(
                rules.json({"allOf": [{"type": "number" if "number" in types else "integer"}, *bounds]})
            )
        if "array" in types:
            options.append(f'"[" {self._items(branch)} "]"')
        if "object" in types:
            members = _members(rules, branch, self._root, self._member, _BARE_KEY, separator='"," SPACE?')
            options.append(f'"{{" {members} "}}"')
        return options

    def _member(self, key: str, value: Sequence[Any]) -> str:
        head = self._rules.define(f'{key} ":"', "KEY")
        return f"{head} SPACE? {self._value(value)}"

    def _items(self, branch: Branch) -> str:
        least, most = (
            max(branch.all("minItems", int), default=0),
            min(branch.all("maxItems", int), default=None),
        )
        fixed: list[Any] = next(iter(branch.all("prefixItems", list) + branch.all("items", list)), [])
        if fixed:
            return ' "," SPACE? '.join(self._value([item]) for item in fixed[:most])
        if most == 0 or False in branch.all("items", bool):
            return ""
        item = self._value(branch.all("items", dict))
        items = f'{item} ("," SPACE? {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return item if most == 1 and least else f"({item if most == 1 else items}){'' if least else '?'}"


def _members(
    rules: Rules,
    branch: Branch,
    root: Any,
    member: Callable[[str, Sequence[Any]], str],
    any_key: str,
    separator: str,
) -> str:
    """An object's members, given the symbols for one. The parameter has a bit for each listed key."""
    required = dict.fromkeys(
        key for keys in branch.all("required", list) for key in keys if isinstance(key, str)
    )
    listed = required | dict.fromkeys(key for keys in branch.all("properties", dict) for key in keys)
    keys = [key for key in listed if key in required or branches(branch.member(key), root)]
    one, rest = rules.new_name(), rules.new_name()
    options = [
        f"{member(json.dumps(key), branch.member(key))} {rest}::"
        + (f"set_bit({bit}) %if bit_clear({bit})" if bit < _BITS else "_")
        for bit, key in enumerate(keys)
    ]
    any_left = f"%if not(is_ones([0:{len(keys)}]))" if 0 < len(keys) <= _BITS else ""
    # Where keys are listed, a further one is more likely a slip than meant, unless the schema invites it.
    if ((further := branch.member(None)) or not listed) and branches(further, root):
        other = f"({any_key} & ~({' | '.join(map(json.dumps, listed))}))" if listed else any_key
        options.append(f"{member(other, further)} {rest}::_")
        any_left = ""
    if not options:
        return '""'
    complete = f"%if is_ones([0:{min(len(required), _BITS)}])" if required else ""
    rules.add(f"{one}::_ ", " | ".join(options))
    rules.add(f"{rest}::_ ", f'{separator} {one}::_ {any_left} | "" {complete}')
    return rules.define(f"{one}::0" + ("" if required else ' | ""'))


def _string(branch: Branch) -> str:
    """A terminal for its text."""
    least, most = max(branch.all("minLength", int), default=0), min(branch.all("maxLength", int), default="")
    parts = [f"/(?s:.{{{least},{most}}})/"] if least or most != "" else []
    return " & ".join(parts + list(map(_pattern, branch.all("pattern", str)))) or ANY_TEXT


def _pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere. One with anchors inside is held to the whole string."""

    inner = pattern.removeprefix("^").removesuffix("$")
    if "$" in inner or "^" in inner.replace("[^", "") or pattern.endswith("\\$"):
        return f"/{llguidance.regex_to_lark(pattern, 'd')}/"
    before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
    return f"/{before}({llguidance.regex_to_lark(inner, 'd')}){after}/"


def _any_of(rules: Rules, options: list[str]) -> str:
    if not options:
        raise invalid(rules.field, "cannot be enforced: an argument's schema allows no value")
    return rules.define(" | ".join(options))
