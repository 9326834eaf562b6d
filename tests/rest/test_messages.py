"""/v1/messages and its count of tokens, through the official client, whose own types check every event."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.rest import agent
from tests.rest.agent import ARGUMENTS, CITY, QUESTION
from tests.rest.helpers import MODEL, read_named_events, serve_http

PATH = "/v1/messages"
WEATHER = {"name": "get_weather", "description": "Today's", "input_schema": CITY}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture
def web(agent_web):
    return agent_web


def client(web, key="none"):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=f"http://{web.grpc.http}", api_key=key, max_retries=0, http_client=transport
    )


def user(content):
    return {"role": "user", "content": content}


def create(web, *messages, **fields):
    message = client(web).messages.create(
        **{"model": "small", "max_tokens": 500, "messages": messages} | fields
    )
    return Message.model_validate(message.to_dict())


def streamed(web, *messages, **fields):
    fields = {"model": "small", "max_tokens": 32000, "messages": messages} | fields
    with client(web).messages.stream(**fields) as stream:
        return stream.get_final_message()


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


def test_a_stream_adds_up_to_the_whole_answer(web):
    whole, parts = (ask(web, user(QUESTION), tools=[WEATHER]) for ask in (create, streamed))
    assert [b.model_dump(exclude={"id"}, exclude_none=True) for b in whole.content] == [
        b.model_dump(exclude={"id"}, exclude_none=True) for b in parts.content
    ]
    body = {"messages": [user(QUESTION)], "tools": [WEATHER], "stream": True}
    events = [
        EVENT.validate_python(e) for e in read_named_events(web.http.post(f"{PATH}?beta=true", json=body))
    ]
    blocks = ["content_block_start", "content_block_stop"] * len(whole.content)
    kinds = [event.type for event in events if event.type != "content_block_delta"]
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]


def test_blocks_reach_the_template_as_grpcs_messages_do(web):
    answer = [
        {"type": "thinking", "thinking": "Hm", "signature": "a"},
        {"type": "redacted_thinking", "data": "a"},
        {"type": "text", "text": "Wait"},
        *({"type": "tool_use", "id": id, "name": "get_weather", "input": {"city": "Oslo"}} for id in "ab"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Sun"}]},
        {"type": "tool_result", "tool_use_id": "b", "content": "Busy", "is_error": True},
        {"type": "text", "text": "Go on", "cache_control": {"type": "ephemeral"}},
        {
            "type": "document",
            "title": "Notes",
            "source": {"type": "text", "media_type": "text/plain", "data": "Dry"},
        },
    ]
    history = [user("Hi"), {"role": "assistant", "content": answer}, user(results)]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief")]
    count = client(web).messages.count_tokens(model=MODEL, messages=history, system=system, tools=[WEATHER])
    assert prompt_tokens(create(web, *history, system=system, tools=[WEATHER]).usage) == count.input_tokens

    calls = [{"id": id, "name": "get_weather", "arguments_json": ARGUMENTS} for id in "ab"]
    messages = [
        {"role": "system", "content": "Be brief"},
        user("Hi"),
        {"role": "assistant", "content": "Wait", "reasoning": "Hm", "tool_calls": calls},
        {"role": "tool", "content": "Sun", "tool_call_id": "a"},
        {"role": "tool", "content": "Error: Busy", "tool_call_id": "b"},
        user("Go on\nNotes\nDry"),
    ]
    tools = [{"name": "get_weather", "description": "Today's", "parameters_json_schema": json.dumps(CITY)}]
    agent.assert_same_prompt(web, count.input_tokens, messages=messages, tools=tools)


def test_an_assistants_last_message_is_continued(web):
    assert create(web, user("Hi"), {"role": "assistant", "content": "Hello."}).content[0].text == " Goodbye."


def test_each_way_to_stop(web):
    stopped = create(web, user("Hi"), stop_sequences=[" Good"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Hello.",
        "stop_sequence",
        " Good",
    )
    assert create(web, user("Hi"), max_tokens=2).stop_reason == "max_tokens"
    full = streamed(web, user("a " * 1000), extra_body={"ignore_eos": True})
    assert full.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(full.usage) + full.usage.output_tokens == agent.CONTEXT


def test_a_named_tool_is_called(web):
    choice = {"type": "tool", "name": "other"}
    tools = [WEATHER, {"name": "other", "input_schema": {"type": "object"}}]
    [call] = create(web, user("Hi"), tools=tools, tool_choice=choice, thinking={"type": "disabled"}).content
    assert (call.name, call.input) == ("other", {})


def test_a_format_is_enforced_and_shown(web):
    class Tags(pydantic.BaseModel):
        tags: list[str]

    parsed = client(web).messages.parse(
        model=MODEL, max_tokens=50, messages=[user("A record")], output_format=Tags
    )
    assert parsed.parsed_output == Tags(tags=["x", "x"])
    assert prompt_tokens(parsed.usage) > prompt_tokens(create(web, user("A record")).usage) + 20


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
SEEN = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": [user([IMAGE])]}, "messages[0].content[0] is an image, and this model cannot see"),
        (
            {"messages": [user([SEEN])]},
            "messages[0].content[0].content[0] is an image, and this model cannot see",
        ),
        (
            {"messages": [user([SEEN | {"tool_use_id": "a" * 300, "content": ""}])], "system": "a"},
            "messages[0].content[0].tool_use_id has 300 bytes",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type is"),
        ({"tools": [WEATHER | {"input_schema": {"type": "array"}}]}, "tools[0].input_schema must"),
        ({"stop_sequences": [""]}, "stop_sequences has an empty string"),
        ({"messages": [user("a " * 2000)]}, "prompt is too long: 20"),
    ],
)
def test_a_refusal_names_the_callers_own_field(web, fields, start):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(web, user("Hi"), **fields)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert body["error"]["message"].startswith(start)


def test_keys_and_names_are_checked_on_both_routes(small_folder, tmp_path):
    (tmp_path / "keys").write_text("secret\n")
    (tmp_path / "template").write_text("{{ messages[0].content }}")
    flags = ("--api-key-file", tmp_path / "keys", "--chat-template", tmp_path / "template")
    with serve_http(small_folder, *flags) as web:
        for name, fields in (("create", {"max_tokens": 1}), ("count_tokens", {})):
            fields = fields | {"messages": [user("Hi")]}
            assert getattr(client(web, "secret").messages, name)(model=MODEL, **fields)
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                getattr(client(web, "wrong").messages, name)(model=MODEL, **fields)
            with pytest.raises(anthropic.NotFoundError, match=r"--alias.*not_found_error"):
                getattr(client(web, "secret").messages, name)(model="other", **fields)
