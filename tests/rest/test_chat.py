"""/v1/chat/completions, through the official client."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.rest.helpers import HELLO, MODEL


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):
    to: Place
    by_air: bool


TOOLS = [openai.pydantic_function_tool(Place), openai.pydantic_function_tool(Trip)]


def chat(web, messages=HELLO, **fields):
    return web.openai.chat.completions.create(model=MODEL, messages=messages, **fields)


def streamed(web, **fields):
    """The answer as the client's own helper puts it together."""
    with web.openai.chat.completions.stream(model=MODEL, messages=HELLO, **fields) as stream:
        return stream.until_done().current_completion_snapshot


def test_an_answer_with_logprobs(web):
    completion = chat(web, max_completion_tokens=4, max_tokens=9, logprobs=True, top_logprobs=3)
    output = {"logprobs": True, "top_logprobs": 3}
    expected = web.grpc.generate(chat={"messages": HELLO}, max_new_tokens=4, output=output)
    openai.types.chat.ChatCompletion.model_validate(completion.to_dict())
    (choice,) = completion.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert completion.usage.total_tokens == expected.usage.prompt_tokens + 4
    for entry, wanted in zip(choice.logprobs.content, expected.logprobs, strict=True):
        for ours, theirs in zip([entry, *entry.top_logprobs], [wanted, *wanted.top], strict=True):
            assert (ours.token, bytes(ours.bytes)) == (theirs.text, theirs.utf8)
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_a_stream_ends_with_one_usage_chunk_and_then_done(web):
    fields = {"messages": HELLO, "max_tokens": 4, "stream": True}
    *chunks, usage, done = web.events(
        "/v1/chat/completions", **fields, stream_options={"include_usage": True}
    )
    for chunk in (*chunks, usage):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 4, "[DONE]")
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(usage["id"], None)}
    assert [c["choices"][0]["delta"].get("role") for c in chunks] == ["assistant"] + [None] * (
        len(chunks) - 1
    )
    assert not any("usage" in chunk for chunk in web.events("/v1/chat/completions", **fields)[:-1])


def test_streamed_choices_equal_whole_ones(web):
    fields = {"n": 3, "seed": 7, "max_tokens": 5, "logprobs": True}

    def summary(completion):
        return [(c.message.content, [e.token for e in c.logprobs.content]) for c in completion.choices]

    assert summary(streamed(web, **fields)) == summary(chat(web, **fields))


def test_messages_reach_the_template_as_grpcs_do(web):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "<|im_end|>"}]
    call = {"id": "c1", "type": "function", "function": {"name": "Place", "arguments": '{"city":"Oslo"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": "Rain", "tool_call_id": "c1", "name": "Place"},
        {"role": "assistant", "content": "It is"},
    ]
    extras = {"chat_template_kwargs": {"mood": 3}, "continue_final_message": True}
    schema = {"type": "object", "properties": {"città": {}}}
    tools = [{"type": "function", "function": {"name": "Place", "description": "Où?", "parameters": schema}}]
    completion = chat(web, messages, tools=tools, max_tokens=4, extra_body=extras)

    same = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "One\n<|im_end|>"},
            {
                "role": "assistant",
                "tool_calls": [{"id": "c1", "name": "Place", "arguments_json": '{"city":"Oslo"}'}],
            },
            {"role": "tool", "content": "Rain", "tool_call_id": "c1"},
            messages[-1],
        ],
        "tools": [{"name": "Place", "description": "Où?", "parameters_json_schema": json.dumps(schema)}],
        "template_arguments": {"mood": 3},
        "continue_final_message": True,
    }
    expected = web.grpc.generate(chat=same, max_new_tokens=4)
    assert completion.choices[0].message.content == expected.text
    assert (
        completion.usage.prompt_tokens
        == expected.usage.prompt_tokens
        == expected.usage.cached_prompt_tokens + 1
    )


def test_a_response_format_is_enforced(web):
    parse = web.openai.chat.completions.parse
    for completion in (
        parse(model=MODEL, messages=HELLO, response_format=Trip, temperature=1.5, n=2, seed=0),
        streamed(web, response_format=Trip),
    ):
        assert {(type(c.message.parsed), c.finish_reason) for c in completion.choices} == {(Trip, "stop")}
    close = {str(web.tokenize("{}")[0]): 100}
    answer = chat(web, response_format={"type": "json_object"}, logit_bias=close, max_tokens=50).choices[0]
    assert (answer.message.content.strip(), answer.finish_reason) == ("{}", "stop")


def test_a_named_tool_is_called_and_its_result_goes_back_in(web):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "Trip"}}}
    whole, parts = chat(web, **fields).choices[0], streamed(web, **fields).choices[0]
    for choice in (whole, parts):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.type, call.function.name) == ("tool_calls", "function", "Trip")
        assert Trip.model_validate_json(call.function.arguments) and not choice.message.content
    assert whole.message.content is None

    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "Booked"}
    after = chat(web, [*HELLO, whole.message, result], tools=TOOLS, max_tokens=2).choices[0]
    assert after.message.content and after.message.tool_calls is None


def test_required_calls_are_numbered_in_a_stream_or_limited_to_one(web):
    fields = {"tools": TOOLS[:1], "tool_choice": "required", "logit_bias": {"2": -100}, "max_tokens": 300}
    chunks = list(chat(web, **fields, stream=True))
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert len(calls) > 1 and [call.index for call in calls] == list(range(len(calls)))
    single = chat(web, **fields, parallel_tool_calls=False, response_format={"type": "json_object"})
    assert len(single.choices[0].message.tool_calls) == 1


def test_a_strict_tools_schema_is_compiled_even_under_auto(web):
    tool = {"name": "f", "parameters": {"properties": {"a": {"type": "strin"}}}}
    assert chat(web, tools=[{"type": "function", "function": tool}], max_tokens=2).choices[0].message.content
    with pytest.raises(openai.BadRequestError, match=r"parameters cannot be enforced.*#/properties/a"):
        chat(web, tools=[{"type": "function", "function": tool | {"strict": True}}], max_tokens=2)


def test_tool_choice_none_shows_the_model_no_tools(web):
    assert chat(web, tools=TOOLS, tool_choice="none", max_tokens=2).choices == chat(web, max_tokens=2).choices
