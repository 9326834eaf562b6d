import datetime
import itertools
import json

import pydantic
import pytest
from slotline.server.errors import CallError
from slotline.server.text.constraints import grammars
from slotline.server.text.constraints.kinds import JsonSchema
from slotline.server.text.constraints.matcher import Matcher, Vocabulary

EOS = 128
ASCII = Vocabulary([bytes([byte]) for byte in range(EOS)] + [b"</s>"], [EOS], [EOS]).index()
DATE = {"type": "string", "format": "date"}


def allows(schema, value):
    return allows_text(schema, json.dumps(value, separators=(",", ":")))


def allows_text(schema, text):
    """Raises if the masks lead into a dead end."""
    grammar = grammars.write(JsonSchema(json.dumps(schema)), None, "schema", None)
    matcher = Matcher(ASCII, grammar, "schema")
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


def test_a_count_of_keys_that_a_repeated_key_could_meet_is_refused():
    assert allows({"required": ["a"], "minProperties": 2}, {"a": 1, "b": 2})
    assert not allows_text({"required": ["a"], "minProperties": 2}, '{"a":1,"a":2}')
    with pytest.raises(CallError, match="minProperties"):
        allows({"items": {"minProperties": 2}}, [])
