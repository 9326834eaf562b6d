"""The grammars of each format allow what its models write, and only what the parser reads as valid calls."""

import functools
import json
import random

import jsonschema
import pytest
from slotline.server.text.answers.thoughts import Place, ThoughtParser
from slotline.server.text.constraints import compiler, grammars
from slotline.server.text.constraints.kinds import JsonSchema
from slotline.server.text.constraints.matcher import Matcher
from slotline.server.text.conversation import Chat, Tool

from tests.dialects import DIALECTS, OWN, template_of

_PART = {
    "type": "object",
    "properties": {"id": {"type": "integer", "minimum": 3, "maximum": 9}, "next": {"$ref": "#/$defs/Next"}},
    "required": ["id"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^[a-c]+/x$", "maxLength": 6},
        "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 5}, {"type": "null"}]},
        "mode": {"enum": ["read", "read all", 7]},
        "dry": {"type": "boolean"},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/Part"}, "minItems": 1, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"const": "a"}, {"type": "null"}], "items": False},
    },
    "required": ["path", "dry"],
    "additionalProperties": False,
    "$defs": {"Part": _PART, "Next": {"anyOf": [{"$ref": "#/$defs/Part"}, {"type": "null"}]}},
}
GOOD = {
    "mode": "read all",
    "path": "ab/x",
    "note": " é\n",
    "dry": False,
    "parts": [{"id": 3, "next": {"id": 9}}],
}
BAD = [{"path": "d/x"}, {"dry": "no"}, {"mode": "write"}, {"parts": []}, {"parts": [{"id": 1}]}, {"other": 1}]
FREE = {"properties": {"text": {"type": "string"}}, "additionalProperties": {"type": "integer"}}
SCHEMAS = {"get": SCHEMA, "get_json": {"const": {}}}
TOOLS = [Tool("get", "", json.dumps(SCHEMA), strict=True), Tool("get_json")]

both_flags = pytest.mark.parametrize("special", [False, True])


@functools.cache
def vocabulary(name, special):
    tokenizer = template_of(name, special).format.tokenizer
    return compiler._vocabulary(tokenizer, len(tokenizer.wrapped), {tokenizer.wrapped.eos_token_id}).index()


def matcher_for(name, special, constraint=None, place=Place.START, tools=TOOLS, **fields):
    format = template_of(name, special).format
    chat = Chat([], tools=tools, **fields)
    grammar = grammars.write(constraint, chat, "field", format, place if format.thought else Place.ANSWER)
    return Matcher(vocabulary(name, special), grammar, "field")


def allows(name, special, text, **fields):
    tokenizer, matcher = template_of(name, special).format.tokenizer, matcher_for(name, special, **fields)
    for token in [*tokenizer.encode(text, False), tokenizer.wrapped.eos_token_id]:
        if not matcher.mask[token // 8] >> token % 8 & 1:
            return False
        matcher.advance(token)
    return True


@both_flags
@pytest.mark.parametrize("name", [*OWN, "glm-4.5"])
def test_a_forced_call_may_be_written_as_the_model_has_learned(name, special):
    dialect, forced = DIALECTS[name], functools.partial(allows, name, special, require_tool_call=True)
    thought, two = (
        dialect.think("Say " + dialect.write_calls(("draft", {}))),
        [("get", GOOD), ("get_json", {})],
    )
    assert forced(dialect.write_calls(("get", GOOD)))
    assert forced(thought + dialect.write_calls(("get_json", {})))
    assert forced(dialect.write_calls(*two)) == dialect.parallel
    assert not forced(dialect.write_calls(*two), single_tool_call=True)
    assert not forced(dialect.write_calls(two[0]), allowed_tools=["get_json"])
    assert not forced(thought + dialect.before_text + "No.")
    assert not forced(dialect.write_calls(("get", {"path": "a/x"})))
    for bad in BAD:
        assert not forced(dialect.write_calls(("get", GOOD | bad))), bad
    loose = {"tools": [Tool("f", "", json.dumps(FREE))]}
    assert forced(dialect.write_calls(("f", {"text": '\n  <a> "1"\n', "more": 1})), **loose)
    assert not forced(dialect.write_calls(("f", {"more": "a"})), **loose)


@both_flags
@pytest.mark.parametrize("name", OWN)
def test_a_strict_tool_leaves_the_model_free_to_talk_but_not_to_miscall_it(name, special):
    dialect, allowed = OWN[name], functools.partial(allows, name, special)
    assert allowed(dialect.think("Hm") + dialect.before_text + 'No {need} for <b> or [1].\n"Bye"')
    aside = {
        "harmony": "<|channel|>commentary<|message|>So.<|end|><|start|>assistant",
        "llama": "So.<|python_tag|>",
    }
    for before in ("", dialect.think("Hm") + aside.get(name, "One moment. <")):
        assert allowed(before + dialect.write_calls(("get", GOOD)))
        assert allowed(before + dialect.write_calls(("get_json", {"any": [1, "a"]})))
        assert not allowed(before + dialect.write_calls(("get", GOOD | BAD[0])))


@both_flags
@pytest.mark.parametrize("name", ["hermes", "gemma", "harmony"])
def test_a_constraint_starts_after_the_thought(name, special):
    dialect = OWN[name]
    allowed = functools.partial(allows, name, special, constraint=JsonSchema('{"const": {"a": 1}}'), tools=[])
    thought, answer = dialect.think("Free <b> {"), dialect.before_text + '{"a": 1}'
    assert allowed(thought + answer) and allowed(answer)
    assert allowed(thought[thought.index("Free") :] + answer, place=Place.THOUGHT)
    assert not allowed(thought + answer.replace("1", "2"))
    assert not allowed(thought + answer, place=Place.ANSWER)
    assert not allowed("Free" + answer, place=Place.THOUGHT)  # It cannot end in the thought.


@both_flags
@pytest.mark.parametrize("name", OWN)
def test_any_walk_through_the_masks_is_a_valid_call(name, special):
    format, chance, called = template_of(name, special).format, random.Random(name), set()
    wrapped = format.tokenizer.wrapped
    for _ in range(12):
        matcher, ids = matcher_for(name, special, place=Place.ANSWER, require_tool_call=True), []
        while wrapped.eos_token_id not in ids[-1:]:
            mask = int.from_bytes(matcher.mask, "little")
            options = [token for token in range(len(wrapped)) if mask >> token & 1]
            likes = [0.05 if format.tokenizer.spell(token, True).isspace() else 1 for token in options]
            matcher.advance(token := chance.choices(options, likes)[0])
            ids.append(token)
        answer = wrapped.decode(ids[:-1])
        if format.thought:
            answer = ThoughtParser(format.thought, Place.ANSWER).add(answer, final=True)[1]
        text, calls = format.call_parser(Chat([], tools=TOOLS)).add(answer, final=True)
        assert (text, bool(calls)) == ("", True), answer
        for call in calls:
            jsonschema.validate(json.loads(call.arguments_json), SCHEMAS[call.name])
            called.add(call.name)
    assert called == set(SCHEMAS)
