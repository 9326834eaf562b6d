"""What agents need of chat completions, and of every stream."""

import random

import pytest
from slotline.server.rest import reply
from slotline.server.rest.messages.request import Block, CreateMessage
from slotline.server.rest.responses.request import CreateResponse, Item

from tests.rest import agent
from tests.rest.agent import CITY
from tests.rest.helpers import HELLO, MODEL

CHAT = "/v1/chat/completions"
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY, "strict": True}}
PATCH = {"type": "custom", "custom": {"name": "files.patch"}}


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_thoughts_names_refusals_and_custom_calls_reach_the_template(agent_web, key):
    call = {"id": "c1", "type": "custom", "custom": {"name": "files.patch", "input": "a"}}
    messages = [
        {"role": "user", "content": key, "name": "ada"},
        {
            "role": "assistant",
            "content": [{"type": "refusal", "refusal": "No"}],
            key: "Hm",
            "tool_calls": [call],
        },
        {"role": "tool", "content": "Done", "tool_call_id": "c1"},
    ]
    usage = agent_web.post(CHAT, messages=messages, reasoning_effort="none", max_tokens=1)["usage"]
    calls = [{"id": "c1", "name": "files.patch", "arguments_json": '{"input": "a"}'}]
    messages[1] = {"role": "assistant", "content": "No", "reasoning": "Hm", "tool_calls": calls}
    agent.assert_same_prompt(agent_web, usage["prompt_tokens"], messages=messages, thinking=False)


@pytest.mark.parametrize(
    ("cue", "arguments", "expected"),
    [
        ("sailors", {}, (agent.DRAFT, "", [agent.ARGUMENTS])),
        ("sailors", {"opened": True}, (agent.DRAFT, "", [agent.ARGUMENTS])),
        ("poetry", {"opened": True}, ("Write ", " to stop.", [])),
        ("poetry", {"enable_thinking": False}, ("", "Write </think> to stop.", [])),
    ],
)
def test_the_prompt_decides_what_is_thought_and_a_drafted_call_is_not_made(
    agent_web, cue, arguments, expected
):
    messages = [{"role": "user", "content": f"For {cue}"}]
    tools = [{"function": {"name": "get_weather"}}]
    said = agent_web.post(CHAT, messages=messages, tools=tools, chat_template_kwargs=arguments)
    said = said["choices"][0]["message"]
    calls = [call["function"]["arguments"] for call in said.get("tool_calls", ())]
    assert (said.get("reasoning", ""), said["content"] or "", calls) == expected

    chat = {"messages": messages, "tools": [{"name": "get_weather"}], "template_arguments": arguments}
    # With so many logprobs, even a unary answer is put together from several deltas.
    answer = agent_web.grpc.generate(chat=chat, output={"top_logprobs": 20})
    assert (answer.reasoning, answer.text, [call.arguments_json for call in answer.tool_calls]) == expected
    assert cue != "sailors" or answer.usage.reasoning_tokens > 1024 / 21


def test_a_custom_tool_gets_its_text(agent_web):
    messages = [{"role": "user", "content": "A script"}]
    answer = agent_web.openai.chat.completions.create(model=MODEL, messages=messages, tools=[PATCH])
    [call] = answer.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "files.patch", agent.PATCH)


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(agent_web):
    other = {"type": "function", "function": {"name": "other"}}
    body = {"messages": HELLO, "tools": [WEATHER, other], "max_tokens": 60, "reasoning_effort": "none"}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    answer = agent_web.post(CHAT, **body, tool_choice=choice)
    assert {call["function"]["name"] for call in answer["choices"][0]["message"]["tool_calls"]} == {"other"}
    assert answer["usage"]["prompt_tokens"] == agent_web.post(CHAT, **body)["usage"]["prompt_tokens"]


def test_a_top_p_of_zero_is_greedy(web):
    body = {"messages": HELLO, "max_tokens": 8}
    greedy = web.post(CHAT, **body, temperature=0)["choices"]
    assert web.post(CHAT, **body, top_p=0, temperature=5)["choices"] == greedy


def test_a_long_chat_gets_the_words_that_gateways_look_for(agent_web):
    message = agent_web.refusal(CHAT, messages=[{"role": "user", "content": "a " * 2000}])["message"]
    assert message.endswith("This model's maximum context length is 1024 tokens: shorten it")


def test_an_alias_is_listed_and_served_on_both_transports(agent_web):
    assert [model.id for model in agent_web.openai.models.list()] == [MODEL, "small"]
    assert agent_web.openai.models.retrieve("small").id == "small"
    assert agent_web.grpc.generate(model="small", prompt="a", max_new_tokens=1).model == MODEL


@pytest.mark.parametrize(
    ("path", "body", "ping"),
    [
        (CHAT, {"messages": HELLO}, ": ping"),
        ("/v1/responses", {"input": "Hello"}, ": ping"),
        ("/v1/messages", {"messages": HELLO}, 'event: ping\ndata: {"type":"ping"}'),
    ],
)
def test_a_silent_stream_is_pinged(agent_web, monkeypatch, path, body, ping):
    body = body | {"stream": True}
    assert ping not in agent_web.http.post(path, json=body).text.split("\n\n")
    monkeypatch.setattr(reply, "SILENCE_SECONDS", 0.002)  # A step of this model takes longer.
    assert ping in agent_web.http.post(path, json=body | {"cache_salt": path}).text.split("\n\n")


def test_no_value_in_any_field_or_item_is_a_server_error(agent_web):
    odd = [True, -1, 2**64, "", "\0", [], [None], [{}], [{"type": "text"}], {}, {"type": 1}, {"type": "a"}]
    chance, bodies = random.Random(0), []
    for path, api, key, item in (
        ("/v1/responses", CreateResponse, "input", Item),
        ("/v1/messages", CreateMessage, "messages", Block),
    ):
        bodies += [(path, {key: HELLO, name: chance.choice(odd)}) for name in [*api.model_fields] * 2]
        for kind in ("reasoning", "function_call", "additional_tools", "tool_use", "tool_result", "document"):
            for name in chance.sample(sorted(item.model_fields), 6):
                piece = {"type": kind, name: chance.choice(odd)}
                turn = {"role": chance.choice(["user", "assistant"]), "content": [piece]}
                bodies.append((path, {key: [*HELLO, piece if item is Item else turn]}))
    for path, body in bodies:
        response = agent_web.http.post(path, json={"max_tokens": 1, "max_output_tokens": 1} | body)
        assert response.status_code in (200, 400, 404), (path, body, response.text)
