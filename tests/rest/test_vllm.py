"""The routes and fields that come from vLLM."""

import json
import re
from types import SimpleNamespace

import pytest
from slotline.server.rest.completions import TextCompletion

from tests.rest.helpers import HELLO, MODEL, read_error

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": 7}},
    "required": ["a"],
    "additionalProperties": False,
}


def test_health(web):
    assert (web.http.get("/health").text, web.http.head("/health").status_code) == ("SERVING\n", 200)


def test_tokenize_and_detokenize(web):
    context = web.grpc.health().model.context_length
    answer = web.post("/tokenize", model=MODEL, prompt="The sky is", return_token_strs=True)
    assert answer == {
        "count": 3,
        "max_model_len": context,
        "tokens": [504, 6376, 314],
        "token_strs": ["The", "Ġsky", "Ġis"],
    }
    assert web.post("/tokenize", prompt="")["tokens"] == []
    assert web.post("/detokenize", tokens=[1, 504, 6376]) == {"prompt": "<|im_start|>The sky"}


def test_tokenize_gives_the_ids_that_a_chat_uses(web):
    tools = [{"type": "function", "function": {"name": "look"}}]
    chat = {"messages": HELLO, "tools": tools, "chat_template_kwargs": {"mood": "Sunny"}}
    ids = web.post("/tokenize", **chat)["tokens"]
    assert ids == web.post(CHAT, **chat, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert re.search(r"(?s)look.*Sunny.*Hello.*assistant$", web.post("/detokenize", tokens=ids)["prompt"])


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/tokenize", {"messages": HELLO, "model": "other"}, 404, "model"),
        ("/detokenize", {"tokens": [10**7]}, 400, "tokens"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/detokenize", {"tokens": [1], "model": "other"}, 404, "model"),
        (TEXT, {"prompt": "a", "priority": -(2**31)}, 400, "priority"),
    ],
)
def test_refusals_name_the_field(web, path, body, status, field):
    assert read_error(web.http.post(path, json=body), status)["param"] == field


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"json": SCHEMA}, r'\s*\{\s*"a"\s*:\s*7\s*\}\s*'),
        ({"json": json.dumps(SCHEMA)}, r'\s*\{\s*"a"\s*:\s*7\s*\}\s*'),
        ({"regex": r"\d{3}-x"}, r"\d{3}-x"),
        ({"choice": ["red", "green"]}, "red|green"),
        ({"grammar": 'start: "a" /[0-9]/'}, r"a\d"),
    ],
)
def test_structured_outputs_mask_and_leave_the_prompt_alone(web, form, pattern):
    answer = web.post(CHAT, messages=HELLO, structured_outputs=form, max_tokens=300)
    assert re.fullmatch(pattern, answer["choices"][0]["message"]["content"])
    assert answer["usage"]["prompt_tokens"] == web.post("/tokenize", messages=HELLO)["count"]
    answer = web.post(TEXT, prompt="a", structured_outputs=form, max_tokens=300)
    assert re.fullmatch(pattern, answer["choices"][0]["text"])


@pytest.mark.parametrize(
    ("form", "others", "field"),
    [
        ({}, {}, ""),
        ({"regex": "a", "choice": ["a"]}, {}, ""),
        ({"regex": "a"}, {"response_format": {"type": "json_object"}}, ""),
        ({"regex": "("}, {}, ".regex"),
        ({"choice": []}, {}, ".choice"),
        ({"json": "{"}, {}, ".json"),
        ({"grammar": "root ::= missing"}, {}, ".grammar"),
        ({"grammar": 'root ::= ("a"'}, {}, ".grammar"),
        ({"json": SCHEMA, "whitespace_pattern": " "}, {}, ".whitespace_pattern"),
    ],
)
def test_bad_structured_outputs(web, form, others, field):
    error = web.refusal(CHAT, messages=HELLO, structured_outputs=form, **others)
    assert error["param"] == f"structured_outputs{field}"


@pytest.mark.parametrize(("path", "source"), [(CHAT, {"messages": HELLO}), (TEXT, {"prompt": "The sky is"})])
def test_return_token_ids(web, path, source):
    prompt = web.post("/tokenize", **source)["tokens"]
    expected = web.grpc.generate(tokens={"ids": prompt}, max_new_tokens=6, sampling={"temperature": 0})
    body = {**source, "max_tokens": 6, "temperature": 0}
    assert "token_ids" not in json.dumps(web.post(path, **body))
    whole = web.post(path, **body, return_token_ids=True)
    for chunks in [whole], web.events(path, **body, return_token_ids=True, stream=True)[:-1]:
        choices = [chunk["choices"][0] for chunk in chunks]
        assert [token for choice in choices for token in choice.get("token_ids", [])] == expected.token_ids
        first, *rest = chunks if path == CHAT else choices
        assert first["prompt_token_ids"] == prompt
        assert not any("prompt_token_ids" in later for later in rest)


def test_a_lower_priority_number_goes_first():
    bodies = [TextCompletion.model_validate({"prompt": "a", "priority": number}) for number in (-5, None, 3)]
    assert [body.queries(SimpleNamespace())[0].priority for body in bodies] == [5, 0, -3]
