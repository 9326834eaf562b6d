"""/v1/responses, through the official client, whose own types check every event."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.rest import agent
from tests.rest.agent import ARGUMENTS, CITY, QUESTION
from tests.rest.helpers import MODEL, read_named_events

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "get_weather", "description": "Today's", "parameters": CITY}
FILES = {
    "type": "namespace",
    "name": "files",
    "description": "",
    "tools": [{"type": "custom", "name": "patch"}],
}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def web(agent_web):
    return agent_web


def events(web, **body):
    found = read_named_events(web.http.post(PATH, json=body | {"stream": True}))
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    for event in found:
        EVENT.validate_python(event)
    return found


def without_ids(output):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]


@pytest.mark.parametrize("question", [QUESTION, "A script", "Hi"])
def test_a_stream_adds_up_to_the_whole_answer(web, question):
    body = {"input": question, "tools": [WEATHER, FILES], "metadata": {"a": "b"}}
    whole, parts = web.post(PATH, **body), events(web, **body)
    assert Response.model_validate(whole).metadata == {"a": "b"}
    kinds = [event["type"] for event in parts]
    assert kinds[:2] + kinds[-1:] == ["response.created", "response.in_progress", "response.completed"]
    done = [event["item"] for event in parts if event["type"] == "response.output_item.done"]
    assert done == parts[-1]["response"]["output"] and without_ids(done) == without_ids(whole["output"])
    for item in done:
        text = "".join(event.get("delta", "") for event in parts if event.get("item_id") == item["id"])
        assert text == (item.get("arguments") or item.get("input") or item["content"][0]["text"])


def test_a_custom_tool_in_a_namespace_gets_its_text(web):
    [call] = web.openai.responses.create(model=MODEL, input="A script", tools=[FILES]).output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "files",
        "patch",
        agent.PATCH,
    )


def test_a_custom_tools_regex_is_enforced(web):
    tool = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": "7{4}"},
    }
    body = {"input": "Hi", "tools": [tool, WEATHER], "tool_choice": {"type": "custom", "name": "pin"}}
    [call] = web.post(PATH, **body, reasoning={"effort": "none"})["output"]
    assert (call["name"], call["input"]) == ("pin", "7777")


def test_items_reach_the_template_as_grpcs_messages_do(web):
    items = [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "One"}, {"type": "input_text", "text": "Two"}],
        },
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "encrypted_content": "a"},
        {"type": "function_call", "call_id": "c1", "name": "get_weather", "arguments": ARGUMENTS},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"type": "custom_tool_call", "call_id": "c2", "namespace": "files", "name": "patch", "input": "a\n"},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "Sun"}]},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "Done"},
        {"type": "additional_tools", "role": "developer", "tools": [WEATHER]},
    ]
    codex = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    usage = web.post(PATH, input=items, instructions="Be brief", tools=[{"type": "web_search"}], **codex)[
        "usage"
    ]
    calls = [
        {"id": "c1", "name": "get_weather", "arguments_json": ARGUMENTS},
        {"id": "c2", "name": "files.patch", "arguments_json": '{"input": "a\\n"}'},
    ]
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "One\nTwo"},
        {"role": "assistant", "content": "No", "reasoning": "Hm", "tool_calls": calls},
        {"role": "tool", "content": "Sun", "tool_call_id": "c1"},
        {"role": "tool", "content": "Done", "tool_call_id": "c2"},
    ]
    tools = [{"name": "get_weather", "description": "Today's", "parameters_json_schema": json.dumps(CITY)}]
    agent.assert_same_prompt(web, usage["input_tokens"], messages=messages, tools=tools)


def test_only_an_allowed_tool_is_called(web):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "other"}]}
    tools = [WEATHER, {"type": "function", "name": "other"}]
    output = web.post(PATH, input=QUESTION, tools=tools, tool_choice=choice)["output"]
    assert "get_weather" not in [item.get("name") for item in output]
    body = {"input": "Hi", "tools": tools, "reasoning": {"effort": "none"}}
    forced = web.post(PATH, **body, tool_choice=choice | {"mode": "required"})["output"]
    assert {item["name"] for item in forced} == {"other"}


def test_a_format_is_enforced_and_shown(web):
    class Tags(pydantic.BaseModel):
        tags: list[str]

    response = web.openai.responses.parse(model=MODEL, input="A record", text_format=Tags)
    assert response.output_parsed == Tags(tags=["x", "x"])
    assert response.usage.input_tokens > web.post(PATH, input="A record")["usage"]["input_tokens"] + 20


def test_a_limit_makes_it_incomplete_and_a_huge_one_is_lowered(web):
    last = events(web, input="Hi", max_output_tokens=2)[-1]
    response = last["response"]
    assert (last["type"], response["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [(item["status"], item["content"][0]["text"]) for item in response["output"]] == [
        ("incomplete", "Hello.")
    ]
    assert web.post(PATH, input="Hi", max_output_tokens=32000)["status"] == "completed"


def test_logprobs_are_included_on_request(web):
    body = {"input": "Hi", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    for response in (web.post(PATH, **body), events(web, **body)[-1]["response"]):
        logprobs = response["output"][0]["content"][0]["logprobs"]
        assert "".join(entry["token"] for entry in logprobs) == agent.SCRIPTS[""] + "<|im_end|>"
        assert {len(entry["top_logprobs"]) for entry in logprobs} == {2}


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
BAD_CALL = {"type": "function_call", "call_id": "c" * 300, "name": "f"}


@pytest.mark.parametrize(
    ("fields", "param", "phrase"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"input": []}, "input", "empty"),
        ({"input": [IMAGE]}, "input[0].content", "fetches no URL"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "stores none"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "remove the item"),
        ({"input": [{"type": "reasoning"}, BAD_CALL], "instructions": "a"}, "input[1].call_id", "300 bytes"),
        ({"tools": [{"type": "web_search"}, WEATHER, WEATHER]}, "tools[2].name", "again"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type", "as a function"),
        ({"tool_choice": {"type": "web_search_preview"}}, "tool_choice", "only function"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "is missing"),
        ({"input": "a " * 2000}, "input", "This model's maximum context length is 1024 tokens"),
    ],
)
def test_a_refusal_names_the_callers_own_field(web, fields, param, phrase):
    error = web.refusal(PATH, **{"input": "Hi", "stream": True} | fields)
    assert error["param"] == param and phrase in error["message"]
