"""What is refused, how it is said, and what is let through."""

import codecs
import json
import random

import openai
import pytest
from slotline.server import limits
from slotline.server.rest.chat import ChatCompletion
from slotline.server.rest.completions import TextCompletion
from slotline.server.rest.lightllm import Parameters

from tests.rest.helpers import HELLO, MODEL, read_error

CHAT, TEXT, LIGHT = "/v1/chat/completions", "/v1/completions", "/generate"
GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    TEXT: {"prompt": "Hello", "max_tokens": 2},
    LIGHT: {"inputs": "Hello"},
    "/generate_stream": {"inputs": "Hello"},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}
AWKWARD = {"function": {"name": "set_max_new_tokens"}}
UNKNOWN = {"type": "function", "function": {"name": "chat.tools.required_tool"}}
AWKWARD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "keep_last_prompt_tokens"}}}

BAD = [
    (TEXT, {"prompt": None}, "prompt", "is missing"),
    (TEXT, {"prompt": []}, "prompt", "no tokens"),
    (TEXT, {"prompt": [1, 49152]}, "prompt", "49152"),
    (TEXT, {"prompt": ["a", 1]}, "prompt[1]", "a string or a list of token ids"),
    (TEXT, {"prompt": [1, True]}, "prompt[0]", "a string or a list of token ids"),
    (TEXT, {"prompt": ["a"] * 257}, "prompt", "has 257 entries; the limit is 256"),
    (TEXT, {"prompt": ["a"] * 3, "n": 100}, "n", "300; the limit is 256"),
    (TEXT, {"n": 0}, "n", "1"),
    (TEXT, {"max_tokens": -1}, "max_tokens", "0 or more"),
    (TEXT, {"max_tokens": 1.5}, "max_tokens", "integer"),
    (TEXT, {"min_tokens": 3}, "min_tokens", "cannot pass max_tokens"),
    (TEXT, {"temperature": -1}, "temperature", "0 or more"),
    (TEXT, {"temperature": "NaN"}, "temperature", "finite"),
    (TEXT, {"temperature": 10**400}, "temperature", "number"),
    (TEXT, {"top_k": -(10**400)}, "top_k", "greater"),
    (TEXT, {"logprobs": 21}, "logprobs", "20"),
    (TEXT, {"logit_bias": {"secret": 1}}, "logit_bias", "integer"),
    (TEXT, {"logit_bias": {"49152": 1}}, "logit_bias", "49152"),
    (TEXT, {"stop": [""]}, "stop", "empty"),
    (TEXT, {"stop_token_ids": [-1]}, "stop_token_ids", "-1"),
    (TEXT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
    (TEXT, {"stream_options": 1}, "stream_options", "an object"),
    (CHAT, {"messages": []}, "messages", "empty"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role", "is missing"),
    (CHAT, {"messages": [{"role": "a\nb"}]}, "messages[0].role", "one word"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "cannot set"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type", "json_object"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "is missing"),
    (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice.function.name", "is missing"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", "at least one of tools"),
    (CHAT, {"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name", "ASCII"),
    (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type", "function"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].custom.name", "ASCII"),
    (CHAT, {"response_format": BAD_SCHEMA}, "response_format", "nonsense"),
    (
        CHAT,
        {"response_format": {"type": "json_object"}, "ignore_eos": True},
        "ignore_eos",
        "with response_format",
    ),
    (LIGHT, {"parameters": {"regular_constraint": "("}}, "parameters.regular_constraint", ""),
    (LIGHT, {"inputs": ["a"]}, "inputs", "a string or a list of token ids"),
    (LIGHT, {"parameters": {"do_sample": True, "top_p": 2}}, "parameters.top_p", "at most 1"),
    (LIGHT, {"parameters": {"max_new_tokens": 0}}, "parameters.max_new_tokens", "1"),
    (LIGHT, {"parameters": {"stop_sequences": [[1, 2]]}}, "parameters.stop_sequences[0]", "one token id"),
    ("/generate_stream", {"parameters": {"n": 2}}, "parameters.n", "must be 1"),
    (LIGHT, {"parameters": {"logit_bias": {"49152": 1}}}, "parameters.logit_bias", "49152"),
    (LIGHT, {"parameters": {"min_new_tokens": 99}}, "parameters.min_new_tokens", "parameters.max_new_tokens"),
    # The caller's own words are left alone.
    (CHAT, {"tools": [AWKWARD, AWKWARD]}, "tools[1].function.name", "is 'set_max_new_tokens' again"),
    (CHAT, {"tools": [AWKWARD], "tool_choice": UNKNOWN}, "tool_choice", "names 'chat.tools.required_tool'"),
    (TEXT, {"response_format": AWKWARD_SCHEMA}, "response_format", "keep_last_prompt_tokens"),
    # These would change the answer.
    (TEXT, {"suffix": "end"}, "suffix", "not supported"),
    (TEXT, {"best_of": 3}, "best_of", "not supported"),
    (TEXT, {"use_beam_search": True}, "use_beam_search", "not supported"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content", "fetches no URL"),
    (CHAT, {"messages": [{"role": "a", "function_call": {}}]}, "messages[0].function_call", "not supported"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions", "not supported"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
    (CHAT, {"guided_json": {}}, "guided_json", "not supported"),
    (CHAT, {"add_generation_prompt": False}, "add_generation_prompt", "continue_final_message"),
    (LIGHT, {"parameters": {"allowed_token_ids": [1]}}, "parameters.allowed_token_ids", "not supported"),
    (LIGHT, {"parameters": {"best_of": 2}}, "parameters.best_of", "not supported"),
    (LIGHT, {"multimodal_params": {"images": [{}]}}, "multimodal_params", "not supported"),
    (CHAT, {"regex": "a+"}, "regex", "not supported"),
    (TEXT, {"grammar": 'root ::= "a"'}, "grammar", "not supported"),
    (LIGHT, {"parameters": {"stop": ["."]}}, "parameters.stop", "not supported"),
    (LIGHT, {"cache_salt": "mine"}, "parameters.cache_salt", "move it into parameters"),
    (
        LIGHT,
        {"parameters": {"input_penalty": False, "repetition_penalty": 1.2}},
        "parameters.input_penalty",
        "counts the prompt",
    ),
]


@pytest.mark.parametrize(("path", "fields", "param", "phrase"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_field_is_named_as_the_caller_spelt_it(web, path, fields, param, phrase):
    error = web.refusal(path, **GOOD[path] | fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert error["message"].startswith(f"{param} ") and phrase in error["message"]


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_harmless_fields_nulls_and_neutral_values_are_accepted(web, path):
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "auto", "new": [1]}
    nulls = dict.fromkeys(("n", "stop", "seed", "logprobs", "logit_bias", "tools", "stream", "suffix"))
    neutral = {"best_of": 1, "length_penalty": 1.0, "use_beam_search": False, "modalities": ["text"]}
    plain = web.post(path, **GOOD[path])
    assert web.post(path, **GOOD[path], **harmless, **nulls, **neutral)["choices"] == plain["choices"]


def test_an_oversized_prompt_is_refused_before_its_stream_starts(web):
    error = web.refusal(TEXT, prompt=[5] * 8190, max_tokens=10, stream=True)
    assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")
    assert "8192 tokens: lower max_tokens to 2" in error["message"]
    assert (
        web.refusal(CHAT, messages=HELLO, max_tokens=8192, stream=True)["code"] == "context_length_exceeded"
    )
    assert "3000000 bytes" in web.refusal("/generate_stream", inputs="a" * 3_000_000)["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"top_p": NaN}',
        b"[" * 100_000,
        '{"prompt": "a"}'.encode("utf-16"),
    ],
    ids=lambda body: str(body[:20]),
)
def test_a_body_that_is_no_json_object(web, body):
    assert read_error(web.http.post(TEXT, content=body), 400)["message"].startswith("the body ")


def test_a_body_as_an_editor_saves_it_and_curl_sends_it(web):
    body = codecs.BOM_UTF8 + json.dumps(GOOD[TEXT], indent=1).replace("\n", "\r\n").encode() + b"\r\n\r\n"
    response = web.http.post(
        TEXT, content=body, headers={"content-type": "application/x-www-form-urlencoded"}
    )
    assert response.json()["choices"] == web.post(TEXT, **GOOD[TEXT])["choices"]


def test_a_declared_size_is_refused_before_the_body_is_sent(web):
    with web.connect() as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_body_in_chunks_or_of_countless_values_is_refused_too(web):
    chunks = iter([b" " * limits.MESSAGE_BYTES, b" "])
    assert str(limits.MESSAGE_BYTES) in read_error(web.http.post(TEXT, content=chunks), 413)["message"]
    for filler, phrase in (
        ([[]] * 100_000, "lists"),
        (["\\"] * 100_000, "strings"),
        ([1] * 1_000_001, "values"),
    ):
        assert phrase in web.refusal(TEXT, 413, **GOOD[TEXT], filler=filler)["message"]
    assert web.post(TEXT, **GOOD[TEXT], filler='\\"{[,' * 1_000_001)  # Text is only text, wherever it is cut.


def test_no_value_in_any_field_is_a_server_error(web):
    odd = [None, True, -1, 2**64, 1e300, "", "\0", [], [None], [[]], [{}], [[-1]], {}, {"type": 1}, {"1": []}]
    cases = [(CHAT, name) for name in ChatCompletion.model_fields]
    cases += [(TEXT, name) for name in TextCompletion.model_fields]
    cases += [(LIGHT, name) for name in Parameters.model_fields]
    chance = random.Random(0)
    for path, name in cases:
        for value in chance.sample(odd, 4):
            fields = {"parameters": {"max_new_tokens": 1, name: value}} if path == LIGHT else {name: value}
            response = web.http.post(path, json=GOOD[path] | {"max_completion_tokens": 1} | fields)
            assert response.status_code in (200, 400, 404), (path, name, value, response.text)


def test_the_official_client_raises_its_own_errors(web):
    with pytest.raises(openai.NotFoundError) as caught:
        web.openai.chat.completions.create(model="other", messages=HELLO, stream=True)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError, match=MODEL):
        web.openai.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match="no route 'POST /v1/moderations'"):
        web.openai.moderations.create(model=MODEL, input="a")
    with pytest.raises(openai.BadRequestError, match="top_p"):
        web.openai.chat.completions.create(model=MODEL, messages=HELLO, top_p=2)
    wrong_method = web.http.get(CHAT)
    assert read_error(wrong_method, 405) and wrong_method.headers["allow"] == "POST"
