"""The parser: thoughts, text and calls, however the answer is cut."""

import json
import random
import re

import pytest
from slotline.server.text.answers import cursor, formats, markup
from slotline.server.text.answers.calls import CallParser
from slotline.server.text.answers.thoughts import Place, ThoughtParser
from slotline.server.text.conversation import Tool

from tests.dialects import DIALECTS, OWN, template_of

CALLS = {format.name: format for format in formats.CALL_FORMATS}
THOUGHTS = {format.name: format for format in formats.THOUGHT_FORMATS}
TYPES = {"text": "string", "version": "string", "word": "string", "flag": "boolean", "options": "object"}
EDIT = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [Tool("a"), Tool("b"), Tool("edit", "", json.dumps(EDIT)), Tool("mcp:a.b/c-d")]
EXACT = {
    "text": '\n    if a < "b" & c:\n\t\\n é 🦒\n',
    "version": "1.10",
    "word": "False",
    "flag": False,
    "options": {"depth": [1, 2.5, None, "x, y: {z"], "empty": {}},
}

A, B = '{"name": "a", "arguments": {"x": 1}}', '{"arguments":{},"name":"b"}'
CALL_A, CALL_B = ("a", '{"x": 1}'), ("b", "{}")
LLAMA = A.replace("arguments", "parameters")
AWKWARD = r'{"s": "}</tool_call>\"[TOOL_CALLS]\ud800", "n": 1e999, "m": 0.10000000000000000001}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parse(format, pieces, thought=None, place=Place.START, tools=TOOLS, **settings):
    """Returns the thought, the text and the calls."""
    first = ThoughtParser(thought, place) if thought else None
    second, reasoning, text, calls = CallParser(CALLS[format], tools, **settings), "", "", []
    for index, piece in enumerate([*pieces, ""]):
        new_reasoning, answer = first.add(piece, index == len(pieces)) if first else ("", piece)
        new_text, new_calls = second.add(answer, index == len(pieces))
        reasoning, text = reasoning + new_reasoning, text + new_text
        calls += [(call.name, call.arguments_json) for call in new_calls]
    return reasoning, text, calls


def parse_every_way(format, answer, *arguments, **settings):
    whole = parse(format, [answer], *arguments, **settings)
    for pieces in [answer, *([answer[:cut], answer[cut:]] for cut in range(len(answer)))]:
        assert parse(format, pieces, *arguments, **settings) == whole
    return whole


@pytest.mark.parametrize("name", DIALECTS)
def test_the_format_is_recognised_and_arguments_arrive_exactly(name):
    dialect, found = DIALECTS[name], template_of(name).format
    assert (found.own_calls.name, bool(found.thought)) == (dialect.format, bool(dialect.thought))
    calls = [("edit", EXACT), ("b", {}), ("mcp:a.b/c-d", {"x": 1})][: 3 if dialect.parallel else 1]
    draft = "Hm.\n\n" + dialect.write_calls(("a", {}))
    answer = dialect.think(draft) + dialect.write_calls(*calls)
    reasoning, text, read = parse_every_way(dialect.format, answer, found.thought)
    assert (reasoning, text) == (draft if dialect.thought else "", "")
    assert [(name, json.loads(arguments)) for name, arguments in read] == calls


@pytest.mark.parametrize(
    ("format", "answer", "text", "calls"),
    [
        ("Hermes", f"Let me see.\n\n{tagged(A)}\n{tagged(B)}\n", "Let me see.", [CALL_A, CALL_B]),
        ("Hermes", f"One <{tagged(A)}\nTwo ", "One <\nTwo ", [CALL_A]),
        ("Hermes", f"<tool_call>{A}\n", "", [CALL_A]),
        ("Hermes", tagged('{"name": "b"}'), "", [CALL_B]),
        ("Hermes", tagged(f'{{"name": "a", "arguments": {AWKWARD}}}'), "", [("a", AWKWARD)]),
        ("Hermes", tagged('{"name": "a') + tagged(B), tagged('{"name": "a'), [CALL_B]),
        ("Hermes", tagged('{"name": "a", "arguments": {"x": "1\n\t2"}}'), "", [("a", r'{"x": "1\n\t2"}')]),
        ("Hermes", tagged(r'{"name": "a", "arguments": "{\"x\": 1}"}'), "", [CALL_A]),
        ("Llama 3", f" {LLAMA}\n", "", [CALL_A]),
        ("Llama 3", f"Well. <|python_tag|>{LLAMA}; {B}", "Well.", [CALL_A, CALL_B]),
        ("Llama 3", f'{{"type": "function", {LLAMA[1:]} Done.', " Done.", [CALL_A]),
        ("Mistral list", f"[TOOL_CALLS] [{A}, {B}]", "", [CALL_A, CALL_B]),
        ("Mistral list", f'Yes [[TOOL_CALLS][{A[:-1]}, "id": "abcdefghi"}}]\n\nNo', "Yes [\n\nNo", [CALL_A]),
        ("Mistral list", f'[TOOL_CALLS][{{"name": "c"}}, {B}]', '[TOOL_CALLS][{"name": "c"}', [CALL_B]),
        ("Mistral", 'Hm[TOOL_CALLS]a[ARGS]{"x": 1}[TOOL_CALLS]b[CALL_ID]x1[ARGS]{}', "Hm", [CALL_A, CALL_B]),
        (
            "Gemma",
            '<|tool_call>call:a{ x: 1, <|"|>y:<|"|>:"z"}<tool_call|>',
            "",
            [("a", '{"x": 1, "y:":"z"}')],
        ),
        (
            "Qwen XML",
            tagged("<function=a>\n<parameter=x>\nUse </parameter> tags.\n</parameter>\n</function>"),
            "",
            [("a", '{"x": "Use </parameter> tags."}')],
        ),
    ],
)
def test_calls_are_taken_out_however_the_answer_is_cut(format, answer, text, calls):
    assert parse_every_way(format, answer) == ("", text, calls)


@pytest.mark.parametrize(
    ("format", "answer"),
    [
        ("Hermes", " Use <tool_call> tags. <tool_"),
        ("Hermes", " \n"),
        ("Hermes", "Hm\n" + tagged(A)[:-20]),
        ("Hermes", tagged(A + "}")),
        ("Hermes", tagged(A.replace('"a"', '"unknown"'))),
        ("Hermes", tagged(A.replace("1", "NaN"))),
        ("Hermes", tagged('{"name": "a", "arguments": [1]}')),
        ("Hermes", tagged('{"name": "a", "x": 1}')),
        ("Hermes", tagged('{"name": 5, "arguments": {}}')),
        ("Hermes", tagged("{}")),
        ("Llama 3", '{"name": "Ada", "born": 1815}'),
        ("Llama 3", f"For example {LLAMA}"),
        ("Llama 3", "<|python_tag|>print(1)"),
        ("Mistral list", "[TOOL_CALLS][]"),
        ("Mistral", '[TOOL_CALLS]a[ARGS]{"x":'),
        (
            "GLM",
            "<tool_call>a<arg_key>x</arg_key><arg_value>1</arg_value>",
        ),  # More arguments may have been due.
        ("Gemma", '<|tool_call>call:a{x:<|"|>1}<tool_call|>'),
    ],
)
def test_what_is_not_a_call_stays_text(format, answer):
    assert parse_every_way(format, answer) == ("", answer, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "number"}, " 1.10 ", "1.10"),
        ({"type": "integer"}, "9" * 5000, "9" * 5000),
        ({"type": "integer"}, "many", '"many"'),
        ({"type": "string"}, '"1"', r'"\"1\""'),
        ({"type": "string"}, "null", '"null"'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "007", '"007"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "[1]", '"[1]"'),
        ({"$ref": "#/$defs/Version"}, "1.10", '"1.10"'),
        ({"enum": ["true", 2]}, "true", '"true"'),
        ({"enum": ["true", 2]}, "2", "2"),
        ({"$ref": "#/properties/x"}, "[1]", "[1]"),
        ({}, "NaN", '"NaN"'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bare_value_is_typed_by_its_schema(schema, text, value):
    tool = Tool("a", "", json.dumps({"properties": {"x": schema}, "$defs": {"Version": {"type": "string"}}}))
    answer = OWN["glm"].write_calls(("a", {"x": text}))
    assert parse("GLM", [answer], tools=[tool])[2] == [("a", f'{{"x": {value}}}')]


_FINAL = "<|start|>assistant<|channel|>final"


@pytest.mark.parametrize(
    ("format", "place", "answer", "reasoning", "text"),
    [
        ("<think>", Place.START, "<think>\nT\n\nU\n</think>\n\n  Hello.\n", "T\n\nU", "  Hello.\n"),
        ("<think>", Place.START, "\n<think>\nT <", "T <", ""),
        ("<think>", Place.START, "\nUse <think>a</think>", "", "\nUse <think>a</think>"),
        ("<think>", Place.START, "<th", "", "<th"),
        ("<think>", Place.THOUGHT, "T</think>a</think>", "T", "a</think>"),
        ("<think>", Place.THOUGHT, "<think>\nT</think>a", "T", "a"),
        ("<think>", Place.CLOSED, "\na</think>b", "", "a</think>b"),
        ("<think>", Place.ANSWER, "\n<think>a</think>b", "", "\n<think>a</think>b"),
        ("[THINK]", Place.START, "[THINK]T[/THINK]a", "T", "a"),
        ("Gemma", Place.START, "<|channel>thought\n<channel|>a", "", "a"),
        ("Gemma", Place.START, "<|channel>th", "", ""),
        ("Harmony", Place.START, f"<|channel|>analysis<|message|>T<|end|>{_FINAL}<|message|>a <", "T", "a <"),
        ("Harmony", Place.THOUGHT, f"T<|end|>{_FINAL} <|constrain|>JSON<|message|>{{}}<|end|>", "T", "{}"),
        ("Harmony", Place.THOUGHT, f"T<|end|>{_FINAL}", "T", ""),
        (
            "Harmony",
            Place.START,
            " to=f<|channel|>commentary<|message|>",
            "",
            " to=f<|channel|>commentary<|message|>",
        ),
        (
            "Harmony",
            Place.START,
            "<|channel|>commentary<|message|>a<|end|><|start|>assistant<|channel|>analysis<|message|>T",
            "T",
            "a",
        ),
    ],
)
def test_the_thought_is_parted_from_the_answer(format, place, answer, reasoning, text):
    assert parse_every_way("Hermes", answer, THOUGHTS[format], place) == (reasoning, text, [])


@pytest.mark.parametrize("name", OWN)
def test_any_jumble_streams_as_it_reads_whole(name):
    dialect, chance, found = OWN[name], random.Random(0), 0
    thought = template_of(name).format.thought
    calls = [dialect.write_calls(call) for call in [("a", {"x": "y"}), ("b", {}), ("unknown", {"x": [1]})]]
    parts = [*calls * 4, dialect.think("T"), dialect.before_text, *dialect.markers.split(), *' \n{}[]<";,x\\']
    for _ in range(400):
        chosen = chance.choices(parts, k=chance.randrange(8))
        answer = "".join(
            part[: chance.randrange(len(part) + 1)] if chance.random() < 0.3 else part for part in chosen
        )
        cuts = sorted(chance.choices(range(len(answer) + 1), k=chance.randrange(12)))
        pieces = [answer[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        place = chance.choice(list(Place))
        whole = parse(dialect.format, [answer], thought, place)
        assert parse(dialect.format, pieces, thought, place) == whole, pieces
        assert parse(dialect.format, answer, thought, place) == whole, answer
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])
        found += len(whole[2])
    assert found > 50


@pytest.mark.parametrize("name", OWN)
def test_the_work_is_linear_in_the_answers_length(name, monkeypatch):
    """It counts the characters that are held whenever a piece arrives, and the reads of markup."""
    dialect, work = OWN[name], [0]

    def count(owner, method, cost):
        original = getattr(owner, method)

        def counted(self, *arguments, **keywords):
            work[0] += cost(self, *arguments)
            return original(self, *arguments, **keywords)

        monkeypatch.setattr(owner, method, counted)

    thought = template_of(name).format.thought
    count(cursor.Cursor, "add", lambda self, text, final: len(self._text) - self._at + len(text))
    count(cursor.Cursor, "cut", lambda self: sum(map(len, self._aside)) + self._at - self._start)
    count(markup.Marker, "search", lambda self, text, at, *_: 1 + min(len(text) - at, 1000))
    count(markup.Marker, "match", lambda *_: 1)
    opened = dialect.write_calls(("a", {"x": "CUT"})).partition("CUT")[0]
    answers = [
        lambda n: dialect.write_calls(("a", {"x": "word " * 10 * n})),
        lambda n: dialect.write_calls(("unknown", {})) + "word " * 10 * n,
        lambda n: opened * n,
        lambda n: dialect.think("T" + "\n" * 50 * n + "U") + "a" + " " * 50 * n + "b",
    ]
    for answer in answers:
        costs = []
        for size in (40, 160):
            work[0] = 0
            parse(dialect.format, re.findall("(?s).{1,4}", answer(size)), thought)
            costs.append(work[0])
        assert costs[1] < 4.5 * costs[0]


def test_arguments_too_deep_to_read_stay_text():
    answer = tagged('{"name": "a", "arguments": {"x": ' + "[" * 100_000 + "]" * 100_000 + "}}")
    assert parse("Hermes", [answer]) == ("", answer, [])


def test_text_and_calls_are_not_held_longer_than_need_be():
    parser = CallParser(formats.HERMES, TOOLS)
    assert parser.add("a <tool_call> b <to", final=False) == ("a <tool_call> b", [])
    assert [call.name for call in parser.add(tagged(A)[3:], final=False)[1]] == ["a"]
    unknown = tagged('{"name": "c"}')
    assert parser.add(unknown + " More", final=False) == (unknown + " More", [])
    assert [call.name for call in parser.add(tagged(B), final=False)[1]] == ["b"]


def test_a_stop_string_may_take_a_calls_closing_tag():
    begun = "<tool_call>a<arg_key>x</arg_key><arg_value>1"
    for text, rest in [(begun + "</arg_value>", ""), (begun, begun), ("Hm ", "Hm ")]:
        said, calls = CallParser(CALLS["GLM"], TOOLS).add(text, final=True, stop="</tool_call>")
        assert (said, len(calls)) == (rest, not rest)


def test_a_single_call_is_the_first():
    assert parse_every_way("Hermes", tagged(A) + tagged(B), single=True) == ("", "", [CALL_A])
