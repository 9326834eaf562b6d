import pytest
from slotline.server.errors import CallError
from slotline.server.text.answers.thoughts import Place
from slotline.server.text.conversation import Chat, Message

from tests.dialects import byte_template, prompt_of, template_of

HELLO = [Message("user", "Hello")]
START, THOUGHT, CLOSED, ANSWER = Place
OWN = {
    "inverted": "{{ messages[0].content }}<think>{{ '</think>' if no_thinking }}",
    "efforts": "{{ messages[0].content }} {{ {'low': 1, 'high': 3, 'max': 4}[thinking_effort or 'high'] }}",
}


def load(name):
    return byte_template(OWN[name]) if name in OWN else template_of(name)


@pytest.mark.parametrize(
    ("name", "default", "on", "off"),
    [
        ("qwen3", START, START, ANSWER),
        ("qwen3.5", THOUGHT, THOUGHT, ANSWER),
        ("qwen3.6", THOUGHT, THOUGHT, ANSWER),
        ("qwen3-coder", ANSWER, ANSWER, ANSWER),
        ("nemotron-3-nano", THOUGHT, THOUGHT, CLOSED),
        ("glm-4.5", START, START, CLOSED),
        ("glm-4.7", THOUGHT, THOUGHT, CLOSED),
        ("gemma-4", CLOSED, START, CLOSED),
        ("deepseek-v3.1", CLOSED, THOUGHT, CLOSED),
        ("deepseek-r1-distill", THOUGHT, THOUGHT, THOUGHT),
        ("minimax-m2", THOUGHT, THOUGHT, THOUGHT),
        ("gpt-oss", START, START, START),
        ("inverted", THOUGHT, THOUGHT, CLOSED),
    ],
)
def test_the_switch_is_found_whatever_it_is_called(name, default, on, off):
    template = load(name)
    for fields, place in [
        ({}, default),
        ({"thinking": True}, on),
        ({"reasoning_effort": "high"}, on),
        ({"thinking": False}, off),
        ({"reasoning_effort": "none"}, off),
    ]:
        chat = Chat(HELLO, **fields)
        assert template.format.place(chat, template.encode(chat)) is place, fields


@pytest.mark.parametrize(
    ("fields", "oss", "own"),
    [
        ({}, "medium", 3),
        ({"thinking": True}, "medium", 3),
        ({"thinking": False}, "low", 1),
        ({"reasoning_effort": "none"}, "low", 1),
        ({"reasoning_effort": "minimal"}, "low", 1),
        ({"reasoning_effort": "medium"}, "medium", 3),
        ({"reasoning_effort": "max"}, "high", 4),
    ],
)
def test_an_effort_is_the_nearest_that_the_template_takes(fields, oss, own):
    assert prompt_of(load("efforts"), Chat(HELLO, **fields)) == f"Hello {own}"
    assert f"Reasoning: {oss}\n" in prompt_of(load("gpt-oss"), Chat(HELLO, **fields))


@pytest.mark.parametrize(
    ("name", "arguments", "fields"),
    [
        ("inverted", {}, {"thinking": True, "reasoning_effort": "none"}),
        ("inverted", {}, {"thinking": False, "reasoning_effort": "low"}),
        ("inverted", {"no_thinking": True}, {"thinking": True}),
        ("inverted", {"enable_thinking": True}, {"reasoning_effort": "none"}),
        ("efforts", {"thinking_effort": "low"}, {"reasoning_effort": "high"}),
        ("efforts", {"thinking_effort": "high"}, {"thinking": False}),
    ],
)
def test_switches_that_contradict_each_other_are_refused(name, arguments, fields):
    with pytest.raises(CallError, match="contradicts"):
        prompt_of(load(name), Chat(HELLO, arguments, **fields))


def test_switches_may_agree_and_an_effort_must_be_known():
    chat = Chat(
        HELLO, {"no_thinking": True, "enable_thinking": False}, thinking=False, reasoning_effort="none"
    )
    assert prompt_of(load("inverted"), chat).endswith("</think>")
    with pytest.raises(CallError, match="must be one of none, minimal"):
        prompt_of(load("inverted"), Chat(HELLO, reasoning_effort="hard"))


@pytest.mark.parametrize(
    ("begun", "place"), [("<think>Hm", THOUGHT), ("<think>a</think>", ANSWER), ("So", ANSWER)]
)
def test_a_continued_message_goes_on_from_where_it_is(begun, place):
    template, chat = load("hermes"), Chat([*HELLO, Message("assistant", begun)], continue_final_message=True)
    assert prompt_of(template, chat).endswith(begun)
    assert template.format.place(chat, template.encode(chat)) is place
