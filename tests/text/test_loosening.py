"""Keywords that no grammar expresses: the grammar keeps what it can, and validation does the rest."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from slotline.server.text.constraints import enforced, loosening, patterns, validator
from slotline.server.text.constraints.kinds import JsonSchema
from slotline.server.text.constraints.matcher import Vocabulary
from slotline.server.text.constraints.trial import Trials

from tests.text.test_schemas import BYTES, INTEGER, allows

STRING = {"type": "string"}


def split(schema):
    return enforced.split(JsonSchema(json.dumps(schema)), None, "schema", True)[2][""]


def verdict(schema, value):
    """`passed`, `masked`, or the validator's words."""
    exact = split(schema).exact
    assert not (exact and validator.fault_in_schema(BYTES, exact))
    if not allows(schema, value):
        return "masked"
    return (exact and validator.fault_in_answer(BYTES, exact, json.dumps(value))) or "passed"


class Colour(enum.StrEnum):
    red = "red"
    sky = "sky blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    toys: set[int]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    toys: set[int]


PET = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
PYDANTIC = [
    (dict[Colour, bool], {"sky blue": True, "red": False}, {"green": True}, "masked"),
    (dict[Literal["a", "b"], int], {"b": 1}, {"b": "x"}, "masked"),
    (dict[uuid.UUID, int], {str(uuid.UUID(int=1)): 1}, {"a": 1}, "propertyNames"),
    (Annotated[dict[str, int], pydantic.Field(min_length=2)], {"a": 1, "b": 2}, {"a": 1}, "minProperties"),
    (set[Colour], ["sky blue", "red"], ["red", "red"], "uniqueItems"),
    (set[int] | None, [1, 2], [1, 1], "'uniqueItems', at '#/properties/v/anyOf/0/uniqueItems'"),
    (PET, {"kind": "dog", "toys": [1]}, {"toys": [1]}, "masked"),
    (PET, {"kind": "cat", "toys": []}, {"kind": "dog", "toys": [1, 1]}, "with the value at '#/v/toys'"),
    (pathlib.Path, "/a/b", 1, "masked"),
    (pydantic.UUID4, str(uuid.UUID(int=1, version=4)), 1, "masked"),
    (pydantic.SecretStr, "a", 1, "masked"),
    (bytes, "a", 1, "masked"),
    (re.Pattern, "a+", 1, "masked"),
    (ipaddress.IPv4Network, "10.0.0.0/8", 1, "masked"),
    (fractions.Fraction, "1/2", [], "masked"),
    (Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)], "1.25", [], "masked"),
    (tuple[datetime.timedelta, set[int]], ["P1D", [1]], ["P1D", [1, 1]], "uniqueItems"),
    (Annotated[float, pydantic.Field(le=1e30)], 1.5, 1e31, "maximum"),
    (Annotated[int, pydantic.Field(multiple_of=10**10)], 2 * 10**10, 5, "multipleOf"),
    (Literal[2**60 + 1], 2**60 + 1, 2**60, "const"),
]


@pytest.mark.parametrize(("kind", "good", "bad", "fault"), PYDANTIC, ids=lambda value: str(value)[:30])
def test_what_pydantic_writes_is_served(kind, good, bad, fault):
    model = pydantic.create_model("Answer", v=(kind, ...))
    model.model_validate_json(json.dumps({"v": good}))
    assert verdict(model.model_json_schema(), {"v": good}) == "passed"
    assert fault in verdict(model.model_json_schema(), {"v": bad})


def text(pattern, **others):
    return STRING | {"pattern": pattern} | others


# The forms in which zod writes records, optional values, tuples, bounds and strings, and MCP servers unions.
RECORD = {"type": "object", "additionalProperties": INTEGER}
OTHERS = [
    (RECORD | {"propertyNames": STRING}, {"a": 1}, {"a": "b"}, "masked"),
    (RECORD | {"propertyNames": text("^a")}, {"ab": 1}, {"b": 1}, "masked"),
    (
        RECORD | {"propertyNames": {"enum": ["a", "b"]}, "required": ["a", "b"]},
        {"a": 1, "b": 2},
        {},
        "masked",
    ),
    ({"anyOf": [{"not": {}}, STRING]}, "a", 1, "masked"),
    ({"properties": {"never": {"not": {}}}}, {}, {"never": 1}, "masked"),
    ({"items": [STRING, {"uniqueItems": True}], "type": "array"}, ["a", [1]], ["a", [1, 1]], "uniqueItems"),
    ({"minimum": 0, "exclusiveMinimum": True, "not": {"const": 2}}, 1, 0, "masked"),
    ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, 0.5, 1e39, "maximum"),
    (text("^[0-9a-f]*$", format="hex"), "0f", "g", "masked"),
    (text(r"^(?=.*\d)[a-z\d]{3}$"), "ab1", "AB1", "masked"),
    (text(r"^(?=.*\d)[a-z\d]{3}$"), "ab1", "abc", "pattern"),
    (text(r"^(?!\.)[\w-\.]+(?<!-)$"), "a-b.c", "a-", "pattern"),
    (text(r"^(a|b)\1$"), "bb", "ab", "pattern"),
    (text(r"\bis\b"), "it is", "this", "pattern"),
    (text(r"^[^[\]]+[^]$"), "ab]", "[b]", "masked"),
    ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, 1, "oneOf"),
    ({"not": {"const": 1}}, 2, 1, "not"),
    ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}, "required"),
    ({"dependentRequired": {"format": ["not"]}}, {"format": 1, "not": 1}, {"format": 1}, "dependentRequired"),
    ({"contains": STRING, "minContains": 2}, ["a", "b"], ["a"], "ontains"),
    (
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
        {"a": 1},
        {"b": 1},
        "unevaluated",
    ),
    ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}, "maxProperties"),
    ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}}, {"ab": 2}, {"ab": 1}, "minimum"),
    ({"patternProperties": {"^a": INTEGER, "^b": STRING}}, {"a": 2, "b": "c"}, {"a": "c"}, "masked"),
]


@pytest.mark.parametrize(("schema", "good", "bad", "fault"), OTHERS, ids=lambda value: str(value)[:30])
def test_other_keywords_are_masked_or_validated(schema, good, bad, fault):
    for wrap, declare in ((lambda v: v, lambda s: s), (lambda v: [v], lambda s: {"items": s})):
        assert verdict(declare(schema), wrap(good)) == "passed"
        assert fault in verdict(declare(schema), wrap(bad))


def test_a_schema_that_a_grammar_expresses_is_not_validated():
    schema = {"properties": {"not": text("^a", format="path"), "if": RECORD | {"propertyNames": STRING}}}
    assert not split(schema).exact and not allows(schema, {"not": "b"})


@pytest.mark.parametrize("pattern", [r"^(?!(a|b)\))[()a-c]+$", r"(?<![ab])c\b", r"^(\w)[(]\1", r"a(?=[)]b)"])
def test_a_regular_pattern_matches_all_that_its_source_does(pattern):
    texts = [a + b + c for a in "abc()" for b in "abc()" for c in "abc() "]
    matched = [each for each in texts if re.search(pattern, each)]
    assert matched and all(allows(text(pattern), each) for each in matched)
    assert patterns.regular(pattern) != pattern


BAD = {"type": "integer", "minimum": 3, "maximum": 2}


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"properties": {"a/b": {"items": {"type": "strin"}}, "c": STRING}}, "#/properties/a~1b/items"),
        ({"properties": {"a": {"$ref": "#/$defs/b"}}, "$defs": {"b": text("(")}}, "#/$defs/b"),
        ({"properties": {"a": {"$ref": "#/absent"}}}, "#/properties/a/$ref"),
        ({"anyOf": [{"$ref": "other.json"}]}, "#/anyOf/0/$ref"),
        ({"type": "object", "properties": {"a": STRING, "b": BAD}, "required": ["a", "b"]}, "#/properties/b"),
        ({"items": {"required": "a"}}, "#/items"),
    ],
)
def test_a_refusal_names_the_place(schema, place):
    assert validator.fault_in_grammar(BYTES, split(schema).loose).endswith(f", at '{place}'")


def test_a_malformed_keyword_that_is_left_to_validation_is_refused_too():
    schema = {"properties": {"a": {"uniqueItems": "yes"}}}
    with pytest.raises(jsonschema.SchemaError):
        jsonschema.Draft202012Validator.check_schema(schema)
    assert validator.fault_in_schema(BYTES, split(schema).exact).endswith("at '#/properties/a/uniqueItems'")


def test_validation_is_bounded_like_compiling():
    trials = Trials(Vocabulary([b"a", b"</s>"], [1], [1]))
    schema = json.dumps({"contains": text(r"^(a|a)*\1$")})
    assert trials.run(validator.fault_in_answer, schema, json.dumps(["a" * 15 + "!"] * 50_000)) is None
    assert trials.run(validator.fault_in_answer, schema, json.dumps(["aa"])) == ""


def test_no_value_of_any_keyword_breaks_the_loosening():
    keywords = [*loosening._BEYOND_GRAMMARS, "propertyNames", "patternProperties", "properties", "required"]
    keywords += [
        "additionalProperties",
        "items",
        "pattern",
        "format",
        "enum",
        "const",
        "type",
        "$ref",
        "oneOf",
    ]
    keywords += [
        "discriminator",
        "multipleOf",
        "minimum",
        "exclusiveMinimum",
        "minProperties",
        "maxProperties",
    ]
    odd = [None, True, False, -1, 10**400, 1e300, "", "[", "#", [], [[]], [{}], [2**60, {}], {}, {"a": 1}]
    odd += [{"not": {}}, {"enum": ["a", []]}, {"propertyName": "a"}, {"$ref": "#"}, {"(?=": {}, "": 1}]
    chance = random.Random(0)
    for _ in range(3000):
        schema = {keyword: chance.choice(odd) for keyword in chance.sample(keywords, 5)}
        assert isinstance(json.loads(split(schema).loose), dict)
