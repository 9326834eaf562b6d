"""A finished answer is validated against what its grammar could not express, on both transports."""

import json

import grpc
import pytest

from tests.rest.agent import CITY, SCRIPTS, TAGS

CHAT = "/v1/chat/completions"
RECORD = [{"role": "user", "content": "A record"}]
VISIT = [{"role": "user", "content": "Oslo for visitors"}]


@pytest.fixture
def web(agent_web):
    yield agent_web
    agent_web.grpc.wait_until_idle()


def tags(**keywords):
    return TAGS | {"properties": {"tags": {"type": "array", **keywords}}}


def under(schema):
    return {"messages": RECORD, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_an_answer_that_fits_is_returned(web):
    choices = web.post(CHAT, **under(tags(contains={"const": "x"})), n=2)["choices"]
    assert [(c["message"]["content"], c["finish_reason"]) for c in choices] == [
        (SCRIPTS["record"], "stop")
    ] * 2


def test_one_that_does_not_names_the_keyword_and_the_place(web):
    error = web.refusal(CHAT, 422, **under(tags(uniqueItems=True)))
    assert (error["code"], error["param"]) == ("aborted", "response_format")
    assert error["message"] == (
        "response_format was not met: the answer fails 'uniqueItems', at '#/properties/tags/uniqueItems' "
        "in the schema, with the value at '#/tags'. Another sample may pass"
    )
    *chunks, last = web.events(CHAT, **under(tags(uniqueItems=True)), stream=True)
    assert last == {"error": error} and not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)

    fields = {"chat": {"messages": RECORD}, "constraint": {"json_schema": json.dumps(tags(uniqueItems=True))}}
    for ask in (web.grpc.generate, web.grpc.stream):
        with pytest.raises(grpc.RpcError) as caught:
            list(ask(**fields))
        assert caught.value.code() is grpc.StatusCode.ABORTED and "uniqueItems" in caught.value.details()


def test_an_answer_that_was_cut_is_not_validated(web):
    for cut in ({"max_tokens": 4}, {"stop": "]"}):
        [choice] = web.post(CHAT, **under(tags(uniqueItems=True)), **cut)["choices"]
        assert choice["finish_reason"] == "length"


@pytest.mark.parametrize(("strict", "choice"), [(True, "auto"), (False, "required")])
def test_a_call_that_fails_its_schema_is_never_delivered(web, strict, choice):
    def ask(banned):
        schema = CITY | {"properties": {"city": {"type": "string", "not": {"const": banned}}}}
        tool = {"function": {"name": "PartialWeather", "parameters": schema, "strict": strict}}
        return web.events(CHAT, messages=VISIT, tools=[tool], tool_choice=choice, stream=True)

    assert "tool_calls" in json.dumps(ask("Lima"))
    *chunks, last = ask("Oslo")
    assert "tool_calls" not in json.dumps(chunks)
    assert (last["error"]["code"], last["error"]["param"]) == ("aborted", "tools[0].function.parameters")


@pytest.mark.parametrize(
    ("value", "place"), [({"type": "strin"}, "'#/properties/city'"), ({"not": 1}, "'#/properties/city/not'")]
)
def test_a_refusal_names_the_tool_and_the_place(web, value, place):
    tools = [
        {"function": {"name": "first", "parameters": CITY}},
        {"function": {"name": "second", "parameters": CITY | {"properties": {"city": value}}}},
    ]
    error = web.refusal(CHAT, messages=VISIT, tools=tools, tool_choice="required")
    assert error["param"] == "tools[1].function.parameters" and error["message"].endswith(place)
