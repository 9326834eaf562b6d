import random

import pytest
from slotline.server.text.conversation import Chat, Tool
from slotline.server.text.tools.scanner import ToolCallScanner

from tests.tool_templates import FORMATS

A, B = '{"name": "a", "arguments": {"x": 1}}', '{"arguments":{},"name":"b"}'
CALL_A, CALL_B = ("a", '{"x": 1}'), ("b", "{}")
LLAMA = A.replace("arguments", "parameters")
AWKWARD = r'{"s": "}</tool_call>\"[TOOL_CALLS]\ud800", "n": 1e999, "m": 0.10000000000000000001}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def scan(family, pieces, **settings):
    scanner = ToolCallScanner(FORMATS[family], Chat([], tools=[Tool("a"), Tool("b")], **settings))
    results = [scanner.add(piece, final=False) for piece in pieces] + [scanner.add("", final=True)]
    calls = [(call.name, call.arguments_json) for _, calls in results for call in calls]
    return "".join(text for text, _ in results), calls


def scan_whole(family, answer):
    text, calls = ToolCallScanner(FORMATS[family], Chat([], tools=[Tool("a"), Tool("b")])).add(
        answer, final=True
    )
    return text, [(call.name, call.arguments_json) for call in calls]


@pytest.mark.parametrize(
    ("family", "answer", "text", "calls"),
    [
        ("hermes", f"Let me see.\n\n{tagged(A)}\n{tagged(B)}\n", "Let me see.", [CALL_A, CALL_B]),
        ("hermes", f"One <{tagged(A)}\nTwo ", "One <\nTwo ", [CALL_A]),
        ("hermes", f"<tool_call>{A}\n", "", [CALL_A]),
        ("hermes", tagged('{"name": "b"}'), "", [CALL_B]),
        ("hermes", tagged(f'{{"name": "a", "arguments": {AWKWARD}}}'), "", [("a", AWKWARD)]),
        ("hermes", tagged('{"name": "a') + tagged(B), tagged('{"name": "a'), [CALL_B]),
        ("llama3", f" {LLAMA}\n", "", [CALL_A]),
        ("llama3", f"Well. <|python_tag|>{LLAMA}; {B}", "Well.", [CALL_A, CALL_B]),
        ("llama3", f'{{"type": "function", {LLAMA[1:]} Done.', " Done.", [CALL_A]),
        ("mistral", f"[TOOL_CALLS] [{A}, {B}]", "", [CALL_A, CALL_B]),
        ("mistral", f'Yes [[TOOL_CALLS][{A[:-1]}, "id": "abcdefghi"}}]\n\nNo', "Yes [\n\nNo", [CALL_A]),
        (
            "mistral-named",
            'Hm[TOOL_CALLS]a[ARGS]{"x": 1}[TOOL_CALLS]b[CALL_ID]x1[ARGS]{}',
            "Hm",
            [CALL_A, CALL_B],
        ),
    ],
)
def test_calls_are_taken_out_however_the_answer_is_cut(family, answer, text, calls):
    assert scan_whole(family, answer) == scan(family, answer) == (text, calls)
    for cut in range(len(answer)):
        assert scan(family, [answer[:cut], answer[cut:]]) == (text, calls)


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("hermes", " Use <tool_call> tags. <tool_"),
        ("hermes", " \n"),
        ("hermes", "Hm\n" + tagged(A)[:-20]),
        ("hermes", tagged(A + "}")),
        ("hermes", tagged(A.replace('"a"', '"unknown"'))),
        ("hermes", tagged(A.replace("1", "NaN"))),
        ("hermes", tagged('{"name": "a", "arguments": [1]}')),
        ("hermes", tagged('{"name": "a", "x": 1}')),
        ("hermes", tagged('{"name": 5, "arguments": {}}')),
        ("hermes", tagged("{}")),
        ("llama3", '{"name": "Ada", "born": 1815}'),
        ("llama3", f"For example {LLAMA}"),
        ("llama3", "<|python_tag|>print(1)"),
        ("mistral", f"[TOOL_CALLS][{A}, {B[:-1]}"),
        ("mistral", "[TOOL_CALLS][]"),
        ("mistral-named", '[TOOL_CALLS]a[ARGS]{"x":'),
    ],
)
def test_what_is_not_a_call_stays_text(family, answer):
    assert scan_whole(family, answer) == scan(family, answer) == (answer, [])


def test_arguments_too_deep_to_read_stay_text():
    answer = tagged('{"name": "a", "arguments": {"x": ' + "[" * 100_000)
    assert scan_whole("hermes", answer) == (answer, [])


@pytest.mark.parametrize("family", FORMATS)
def test_any_jumble_streams_as_it_reads_whole(family):
    chance = random.Random(0)
    parts = [*FORMATS[family].markers * 3, A, B, *["a[ARGS]{}", f"[{A}]"] * 2, *' \n{}[]<";,x']
    found = 0
    for _ in range(1000):
        pieces = chance.choices(parts, k=chance.randrange(8))
        whole = scan_whole(family, "".join(pieces))
        assert scan(family, pieces) == scan(family, "".join(pieces)) == whole
        found += len(whole[1])
    assert found > 10


def test_text_and_calls_are_not_held_longer_than_need_be():
    scanner = ToolCallScanner(FORMATS["hermes"], Chat([], tools=[Tool("a")]))
    assert scanner.add("a <tool_call> b <to", final=False) == ("a <tool_call> b", [])
    assert [call.name for call in scanner.add(tagged(A)[3:], final=False)[1]] == ["a"]


def test_a_single_call_is_the_first():
    for pieces in ([tagged(A), tagged(B)], [tagged(A) + tagged(B)]):
        assert scan("hermes", pieces, single_tool_call=True) == ("", [CALL_A])
