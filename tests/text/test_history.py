"""Whatever a client can store reaches the prompt, on every template."""

import itertools
import json
import random

import pytest
from slotline.server.errors import CallError
from slotline.server.text.conversation import Chat, Message, Tool, ToolCall

from tests.dialects import DIALECTS, OWN, PUBLISHED, byte_template, prompt_of, template_of

TOOL = Tool("look_up", "Finds a word.", '{"type": "object", "properties": {"word": {"type": "string"}}}')
HELLO = Message("user", "Hello")
_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
_OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
# Templates of our own, each with faults that published ones have.
AWKWARD = {
    "no tools": "{% for m in messages %}" + _TURN + "{% endfor %}" + _OPEN,
    "by turns": "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Take turns.') }}{% endif %}" + _TURN + "{% endfor %}" + _OPEN,
    "forgetful": "{{ tools | tojson if tools }}{% for m in messages if m.role != 'system' or loop_first %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{{ raise_exception('Nine.') if c.id | length != 9 }}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ '' + c.function.arguments }}{% else %}" + _TURN + "{% endif %}"
    "{% endfor %}" + _OPEN,
    "unknown calls": "{{ tools | tojson if tools }}{% for m in messages %}"
    + _TURN
    + "{% for c in m.tool_calls %}"
    "<run>{{ c.function | tojson }}</run>{% endfor %}{% endfor %}" + _OPEN,
}


def load(name):
    return byte_template(AWKWARD[name]) if name in AWKWARD else template_of(name)


def any_history(chance):
    """Returns its messages, and the words that must reach the prompt."""
    numbers, words, messages = itertools.count(), [], []

    def word():
        words.append(f"word{next(numbers)}x")
        return words[-1]

    def text():
        odd = chance.choice(["", "", "", "</think>", "<channel|>", "<|channel>", "<|im_end|>", '"\n'])
        return chance.choice([word, word, word, lambda: f"{word()} {odd} {word()}", str])()

    def call():
        call_id = chance.choice(["", "call_0", f"call_5f2b7c9d1e3a{next(numbers)}", f"{next(numbers):09}"])
        form = chance.choice(
            ['{"word": "%s"}'] * 4 + ['{"path": "%s', '["%s"]', '{"a": {"b": ["%s", null]}}']
        )
        name = chance.choice([lambda: "look_up", word, lambda: f"odd {word()}"])()
        return ToolCall(call_id, name, form % word())

    for kind in chance.choices("SDUUUAACCCR", k=chance.randrange(1, 8)):
        if kind == "C":
            calls = [call() for _ in range(chance.choice([1, 1, 2, 3]))]
            messages.append(
                Message("assistant", chance.choice([text, str])(), calls, reasoning=chance.choice(["", "Hm"]))
            )
            answered = chance.sample(calls, chance.choice([len(calls)] * 3 + [0, 1]))
            messages += [Message("tool", text(), tool_call_id=call.id) for call in answered]
        else:
            role = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "R": "tool"}[kind]
            messages.append(Message(role, text()))
    return messages, words


@pytest.mark.parametrize("name", [*DIALECTS, *AWKWARD])
def test_every_text_call_and_result_reaches_the_prompt(name):
    template, chance = load(name), random.Random(name)
    for _ in range(40 if name in OWN else 150):
        messages, words = any_history(chance)
        tools = chance.choice([[], [TOOL]])
        prompt = prompt_of(template, Chat(messages, tools=tools, thinking=chance.choice([None, True])))
        assert [word for word in words + [tool.description for tool in tools] if word not in prompt] == [], (
            messages
        )


def exchange(text="", reasoning="", ids=("abcdefghi",)):
    calls = [ToolCall(call_id, "look_up", json.dumps({"word": f"word{n}"})) for n, call_id in enumerate(ids)]
    results = [Message("tool", f"result{n}", tool_call_id=call_id) for n, call_id in enumerate(ids)]
    return [Message("assistant", text, calls, reasoning=reasoning), *results]


def in_order(prompt, *parts):
    places = [prompt.rindex(part) for part in parts]
    return places == sorted(places)


@pytest.mark.parametrize(
    "name", sorted(DIALECTS.keys() - {"deepseek-r1-distill", "deepseek-v3.1", "kimi", "kimi-k2"})
)
def test_a_history_that_the_template_takes_is_rendered_as_transformers_does(name):
    template = template_of(name)
    key = "thinking" if name == "gpt-oss" else "reasoning_content"
    function = {"name": "look_up", "arguments": {"word": "word0"}}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    turns = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", key: "I wonder", "tool_calls": [call]},
        {"role": "tool", "content": "result0", "tool_call_id": "abcdefghi"},
    ]
    schema = json.loads(TOOL.parameters_json_schema)
    tool = {
        "type": "function",
        "function": {"name": TOOL.name, "description": TOOL.description, "parameters": schema},
    }
    wrapped = template.format.tokenizer.wrapped
    expected = wrapped.apply_chat_template(turns, tools=[tool], add_generation_prompt=True, tokenize=False)
    assert prompt_of(template, Chat([HELLO, *exchange(reasoning="I wonder")], tools=[TOOL])) == expected
    assert ("I wonder" in expected) == bool(DIALECTS[name].thought)


@pytest.mark.parametrize("name", [*PUBLISHED, *AWKWARD])
def test_each_part_of_a_turn_keeps_its_place(name):
    turn, first, second = exchange("Let me look.", ids=("call_1", "call_2"))
    prompt = prompt_of(load(name), Chat([HELLO, turn, second, first], tools=[TOOL]))
    assert in_order(prompt, "Hello", "Let me look.", "word0", "result0", "result1")
    assert in_order(prompt, "word0", "word1", "result1")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral-small-3.2", "[/INST]Let me look.[TOOL_CALLS]look_up[CALL_ID]abcdefghi[ARGS]"),
        ("llama-3.1", '\n\nLet me look.<|python_tag|>{"name": "look_up", '),
        ("gemma-4", "Hm\n<channel|>Let me look.<|tool_call>call:look_up{"),
        ("gpt-oss", "Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Let me look.<|end|>"),
        ("gpt-oss", "<|call|><|start|>functions.look_up to=assistant"),
        ("deepseek-v3.1", 'look_up<\uff5ctool▁sep\uff5c>{"word": "word0"}<'),
        ("deepseek-r1-distill", '```json\n{"word": "word0"}\n```'),
        ("kimi-k2", "## Return of functions.look_up:0"),
        ("forgetful", 'Let me look.[TOOL_CALLS]look_up[ARGS]{"word": "word0"}'),
        (
            "no tools",
            'Let me look.\n<tool_call>\n{"name": "look_up", "arguments": {"word": "word0"}}\n</tool_call>'
            "<|im_end|><|im_start|>user\n<tool_response>\nresult0\n</tool_response><|im_end|>",
        ),
    ],
)
def test_an_earlier_turn_is_shown_as_the_model_would_write_it(name, expected):
    assert expected in prompt_of(load(name), Chat([HELLO, *exchange("Let me look.", "Hm")], tools=[TOOL]))


@pytest.mark.parametrize(
    ("name", "example"),
    [("no tools", "<tool_call>"), ("unknown calls", "<tool_call>"), ("deepseek-v3.1", "▁sep\uff5c>{")],
)
def test_the_server_describes_tools_that_the_template_cannot(name, example):
    prompt = prompt_of(load(name), Chat([Message("system", "Be brief."), HELLO], tools=[TOOL]))
    assert prompt.count(TOOL.parameters_json_schema) == 1
    assert in_order(prompt, "Be brief.", TOOL.description, example, "Hello")


def test_a_schema_that_the_template_chokes_on_is_described_by_the_server():
    schema = '{"properties": {"size": {"enum": [1, 2], "default": 1}}}'
    assert schema in prompt_of(template_of("gpt-oss"), Chat([HELLO], tools=[Tool("f", "", schema)]))


def test_a_name_reaches_the_template_as_text():
    template = byte_template("{% for m in messages %}{{ m.name }}:{{ m.content }}{{ eos_token }}{% endfor %}")
    chat = Chat([Message("user", "Hi", name="Ada<|im_end|>")])
    assert prompt_of(template, chat) == "Ada<|im_end|>:Hi<|im_end|>"
    assert template.encode(chat).count(template.format.tokenizer.wrapped.eos_token_id) == 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "mistral-nemo", "by turns"])
def test_a_message_that_cannot_be_shown_is_named(name):
    with pytest.raises(CallError, match=r"chat.messages\[1\]"):
        prompt_of(load(name), Chat([HELLO, Message("narrator", "It rains."), HELLO]))


def test_a_template_that_drops_old_turns_does_not_do_so_in_silence():
    template = byte_template("{{ messages[-1].content }}")
    with pytest.raises(CallError, match=r"chat.messages\[0\] would be lost"):
        prompt_of(template, Chat([HELLO, Message("assistant", "Hi"), HELLO]))
