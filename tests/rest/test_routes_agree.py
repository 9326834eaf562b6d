"""The same request gives the same tokens on every route."""

import json

import pytest
from slotline.v1.tokenizer_pb2 import TokenizeRequest

from tests.rest.helpers import HELLO
from tests.schemas import Ticket

NONE = {"content": []}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1.7, "seed": 0},
    {"temperature": 1.7, "seed": 1, "top_k": 5},
    {"temperature": 1.7, "seed": 2, "top_p": 0.3},
    {"temperature": 1.7, "seed": 2**64 - 1, "min_p": 0.4},
    {"temperature": 0, "repetition_penalty": 0.2},
    {"temperature": 0, "presence_penalty": -9},
    {"temperature": 0, "frequency_penalty": -6, "logit_bias": {500: 3}},
]


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_every_route_gives_grpcs_tokens(web, sampling):
    chat = {"messages": HELLO}
    ids = list(web.grpc.tokenizer.Tokenize(TokenizeRequest(chat=chat)).token_ids)
    expected = web.grpc.generate(chat=chat, max_new_tokens=6, sampling=sampling, output={"logprobs": True})
    spellings = [entry.utf8 for entry in expected.logprobs]
    neutral = {"temperature": sampling["temperature"], "seed": sampling.get("seed")}
    if sampling.keys() - neutral.keys():  # A route that dropped the field would be seen.
        assert web.grpc.generate(chat=chat, max_new_tokens=6, sampling=neutral).text != expected.text

    def choices(path, stream, **fields):
        fields |= sampling | {"max_tokens": 6, "stream": stream}
        parts = web.events(path, **fields)[:-1] if stream else [web.post(path, **fields)]
        return [part["choices"][0] for part in parts]

    for stream in (False, True):
        parts = choices("/v1/chat/completions", stream, messages=HELLO, logprobs=True)
        assert [
            bytes(e["bytes"]) for part in parts for e in (part["logprobs"] or NONE)["content"]
        ] == spellings
        assert "".join(part["delta" if stream else "message"]["content"] for part in parts) == expected.text
        parts = choices("/v1/completions", stream, prompt=ids, logprobs=0)
        assert [token.encode() for part in parts for token in part["logprobs"]["tokens"]] == spellings
        assert "".join(part["text"] for part in parts) == expected.text

    lightllm = {"inputs": ids, "parameters": sampling | {"do_sample": True, "max_new_tokens": 6}}
    assert web.post("/generate", **lightllm)["generated_text"] == [expected.text]
    events = web.events("/generate_stream", **lightllm)
    assert [event["token"]["id"] for event in events] == list(expected.token_ids)


def test_every_route_gives_grpcs_constrained_answer(web):
    schema, sampling = Ticket.model_json_schema(), {"temperature": 1.5, "seed": 4}
    # Only the chat route shows the schema, so the others are sent what it adds.
    shown = f"Answer in JSON that fits this schema:\n{json.dumps(schema)}"
    chat = {"messages": [{"role": "system", "content": shown}, *HELLO]}
    ids = list(web.grpc.tokenizer.Tokenize(TokenizeRequest(chat=chat)).token_ids)
    expected = web.grpc.generate(chat=chat, sampling=sampling, constraint={"json_schema": json.dumps(schema)})
    Ticket.model_validate_json(expected.text)

    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    fields = sampling | {"max_tokens": 400, "response_format": form}
    [choice] = web.post("/v1/chat/completions", messages=HELLO, **fields)["choices"]
    assert choice["message"]["content"] == expected.text
    assert web.post("/v1/completions", prompt=ids, **fields)["choices"][0]["text"] == expected.text
    parameters = sampling | {"do_sample": True, "max_new_tokens": 400, "guided_json": schema}
    assert web.post("/generate", inputs=ids, parameters=parameters)["generated_text"] == [expected.text]
    events = web.events("/generate_stream", inputs=ids, parameters=parameters)
    assert [event["token"]["id"] for event in events] == list(expected.token_ids)
