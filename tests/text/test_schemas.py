import datetime
import itertools
import json
import random
import re

import jsonschema
import pydantic
import pytest
from slotline.server.errors import CallError
from slotline.server.text.answers.thoughts import Place
from slotline.server.text.constraints import enforced, grammars
from slotline.server.text.constraints.kinds import JsonSchema
from slotline.server.text.constraints.matcher import Matcher, Vocabulary

from tests.schemas import SCHEMAS

EOS = 255
BYTES = Vocabulary([bytes([byte]) for byte in range(EOS)] + [b"</s>"], [EOS], [EOS]).index()
DATE = {"type": "string", "format": "date"}


def grammar_of(schema):
    loose, _, _ = enforced.split(JsonSchema(json.dumps(schema)), None, "schema", True)
    return grammars.write(loose, None, "schema", None, Place.ANSWER)


def allows(schema, value):
    return allows_text(schema, json.dumps(value, separators=(",", ":"), ensure_ascii=False))


def allows_text(schema, text):
    """Raises if the masks lead into a dead end."""
    matcher = Matcher(BYTES, grammar_of(schema), "schema")
    for token in [*text.encode(), EOS]:
        if not matcher.mask[token // 8] >> token % 8 & 1:
            return False
        if token != EOS:
            matcher.advance(token)
    return True


YEARS = ["0000", "0001", "0040", "0400", "1900", "1996", "2000", "2023", "2024"]
DAYS = ["01-31", "02-19", "02-28", "02-29", "02-30", "04-31", "12-29"]
TIMES = ["23:59:59Z", "23:59:60Z", "00:00:00.5+01:00"]
TEXTS = {
    datetime.date: [f"{year}-{day}" for year, day in itertools.product(YEARS, DAYS)],
    datetime.time: TIMES,
    datetime.datetime: [f"{year}-02-29T{time}" for year, time in itertools.product(YEARS[-2:], TIMES)],
}


@pytest.mark.parametrize("kind", TEXTS)
def test_a_format_allows_what_pydantic_reads(kind):
    adapter = pydantic.TypeAdapter(kind)

    def reads(text):
        try:
            return adapter.validate_python(text) is not None
        except pydantic.ValidationError:
            return False

    schema, texts = adapter.json_schema(), TEXTS[kind]
    assert [text for text in texts if allows(schema, text)] == list(filter(reads, texts))


@pytest.mark.parametrize(
    ("schema", "wrap"),
    [
        ({"properties": {"default": DATE}}, lambda day: {"default": day}),
        ({"items": {"$ref": "#/$defs/enum"}, "$defs": {"enum": DATE}}, lambda day: [day]),
        ({"oneOf": [DATE, {"type": "null"}]}, str),
        (DATE | {"pattern": "^20"}, str),
    ],
)
def test_a_date_is_narrowed_wherever_it_is(schema, wrap):
    assert allows(schema, wrap("2024-02-29")) and not allows(schema, wrap("2023-02-29"))


def test_the_rest_of_a_schema_keeps_its_meaning():
    assert not allows(DATE | {"allOf": [{"pattern": "^19"}]}, "2024-02-29")
    assert allows({"const": DATE}, DATE)
    assert allows({"properties": {"format": DATE}}, {"format": "2024-02-29"})


@pytest.mark.parametrize("key", ["a", r"\u0061", r"a\/b", r"a\u000a"])
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {name: {"type": "integer"} for name in ("a", "a/b", "a\n")}},
        {"patternProperties": {"^a": {"type": "integer"}}},
    ],
)
def test_no_spelling_of_a_key_evades_its_schema(schema, key):
    assert allows(schema, {"a": 1, "z": 'x\n"\\'})
    assert not allows_text(schema, f'{{"a":1,"{key}":"x"}}')


def test_a_repeated_key_does_not_meet_a_count_of_keys():
    assert allows({"required": ["a"], "minProperties": 2}, {"a": 1, "b": 2})
    assert not allows_text({"required": ["a"], "minProperties": 2}, '{"a":1,"a":2}')


INTEGER = {"type": "integer"}
SPAN = {"type": "object", "properties": {"end": INTEGER, "start": INTEGER}, "additionalProperties": False}
MIXED = {
    "type": "object",
    "properties": {"a": INTEGER, "x": INTEGER, "b": INTEGER, "y": INTEGER, "never": False},
    "required": ["b", "a"],
}


@pytest.mark.parametrize("schema", [{"type": "object"}, MIXED, MIXED | {"properties": {"a": INTEGER}}])
def test_json_may_be_spaced_but_not_without_end(schema):
    value = {"a": 1, "b": 2, "z": [{"k": []}, 257.21]}
    for style in ({}, {"indent": 4}, {"indent": "\t"}):
        assert allows_text(schema, f" {json.dumps(value, **style)}\r\n")
    tokens = re.findall(r'"\w"|[\d.]+|\S', json.dumps(value))
    for at in range(len(tokens) + 1):
        before, after = "".join(tokens[:at]), "".join(tokens[at:])
        assert allows_text(schema, before + " " * 40 + after)
        assert not allows_text(schema, before + " " * 41 + after)


@pytest.mark.parametrize("further", [False, True])
def test_required_keys_keep_their_order_and_optional_ones_come_anywhere_once(further):
    schema = MIXED | {"additionalProperties": further}
    for keys in itertools.chain(*(itertools.product("abxyz", repeat=count) for count in range(5))):
        keys = "".join(keys)
        right = re.fullmatch("abz*" if further else "ab", re.sub("[xy]", "", keys))
        right = bool(right) and keys.count("x") < 2 and keys.count("y") < 2
        assert allows_text(schema, "{" + ",".join(f'"{key}":1' for key in keys) + "}") == right, keys
    assert not allows(schema, {"a": 1, "b": 1, "x": "one"})
    assert not allows(schema, {"a": 1, "b": 1, "never": 1})


@pytest.mark.parametrize("required", [0, 512, 1000])
def test_an_object_may_have_many_keys(required):
    keys = [f"key{n}" for n in range(required + 1000)]
    assert allows(MIXED | {"required": keys[:required]}, dict.fromkeys(keys, 1))


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {str(n): {} for n in range(9000)}, "anyOf": [{}] * 200},
        {
            "properties": {f"k{n}": {"items": {"$ref": "#/$defs/big"}, "maxItems": n} for n in range(2000)},
            "$defs": {"big": {"enum": list(range(9000))}},
        },
        {
            "prefixItems": [{"propertyNames": {"$ref": "#/$defs/big"}, "additionalProperties": {}}] * 2000,
            "$defs": {"big": {"enum": list(map(str, range(5000)))}},
        },
    ],
)
def test_a_schema_never_makes_a_huge_grammar(schema):
    assert len(grammar_of(schema)) < 4 * len(json.dumps(schema))


def test_a_comma_never_leads_to_a_dead_end():
    assert not allows_text(SPAN, '{"start":1,"end":2,')
    assert allows(SPAN, {}) and not allows(SPAN | {"minProperties": 1}, {})


@pytest.mark.parametrize(
    "schema",
    [
        SPAN,
        SPAN | {"type": ["object", "null"], "$id": "https://example.com/span", "minProperties": 1},
        {"$ref": "#/$defs/a%20b~1", "$defs": {"a b/": SPAN}},
        {"allOf": [{"properties": {"end": INTEGER}}, {"properties": {"start": INTEGER}}]},
        {"anyOf": [SPAN, {"type": "null"}]},
        {"oneOf": [SPAN, {"type": "null"}]},
        SPAN | {"anyOf": [{"required": [key]} for key in ("start", "end", "forbidden")]},
        SPAN | {"properties": {"end": INTEGER, "start": {"$ref": "#/properties/end"}}},
        SPAN | {"properties": {f"key{n}": INTEGER for n in range(300)} | SPAN["properties"]},
    ],
)
def test_an_optional_key_is_not_lost_however_the_object_is_declared(schema):
    assert allows(schema, {"start": 1, "end": 2}) and allows(schema, {"end": 2, "start": 1})
    assert not allows(schema, {"start": "one"})
    assert allows(schema, None) == jsonschema.Draft202012Validator(schema).is_valid(None)


def test_a_value_may_refer_to_the_whole():
    schema = SPAN | {
        "properties": {"next": {"$ref": "#"}, "n": {"$ref": "#/$defs/n"}},
        "$defs": {"n": INTEGER},
    }
    assert allows(schema, {"n": 1, "next": {"next": {}, "n": 2}})
    assert not allows(schema, {"next": {"n": "two"}})


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"properties": {"a": {"$ref": "#/absent"}}}, "does not exist"),
        ({"properties": {"a": 1, "b": {}}}, "object or boolean"),
        ({"required": "end"}, "array"),
    ],
)
def test_an_object_with_optional_keys_is_refused_like_any_other(extra, cause):
    with pytest.raises(CallError, match=cause):
        allows(SPAN | extra, {})


@pytest.mark.parametrize("schema", [*SCHEMAS, SPAN, MIXED, {"anyOf": [SPAN, MIXED]}])
def test_any_walk_through_the_masks_ends_in_a_valid_answer(schema):
    grammar, chance = grammar_of(schema), random.Random(0)
    weights = {EOS: 9, **dict.fromkeys(b'"}],', 30), ord("\\"): 9}
    for _ in range(10):
        matcher, text = Matcher(BYTES, grammar, ""), bytearray()
        while True:
            allowed = [token for token in range(EOS + 1) if matcher.mask[token // 8] >> token % 8 & 1]
            [token] = chance.choices(allowed, [weights.get(token, 1) for token in allowed])
            if token == EOS:
                break
            text.append(token)
            matcher.advance(token)
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("value", ["\x1b[0m", "\x7f", "\0"])
def test_a_control_character_is_kept(value):
    for schema in ({"const": value}, {"enum": [value, 1]}, {"pattern": f"^{re.escape(value)}$"}):
        assert allows_text(schema, json.dumps(value).replace("\x7f", r"\u007f"))
        assert not allows(schema, value[1:])
        with pytest.raises(CallError, match="control character"):
            allows({"patternProperties": {"^a": schema}}, {})


def test_a_string_may_be_written_with_escapes():
    schema = {"properties": {"name": {"type": "string", "maxLength": 8}}, "required": ["name"]}
    assert allows_text(schema, json.dumps({"name": "Müller 🦒"}))
    assert not allows_text(schema, r'{"name": "\ud83e"}')


@pytest.mark.parametrize("key", [r"\u0061", r"a\u000a"])
def test_no_spelling_of_a_nested_key_evades_its_schema(key):
    schema = {"properties": {"in": {"properties": {"a": INTEGER, "a\n": INTEGER}}}}
    assert allows(schema, {"in": {"a": 1, "z": "x"}})
    assert not allows_text(schema, f'{{"in":{{"a":1,"{key}":"x"}}}}')


def test_a_large_integer_is_not_rounded():
    assert allows({"enum": [2**53 + 1]}, 2**53 + 1)
    assert not allows({"type": "integer", "maximum": 2**53 + 3}, 2**53 + 4)
    assert allows({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**62 + 1)
