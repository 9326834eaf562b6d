"""Bad input gets a clear status before it is queued, and disturbs nobody."""

import math

import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from slotline.v1 import inference_pb2 as pb
from slotline.v1 import tokenizer_pb2

from tests.e2e.helpers import ENDLESS, live_call, refused
from tests.serving import joined, serve

HELLO = {"prompt": "Hello"}
USER = {"role": "user", "content": "Hello"}
FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
NOT_FINITE = (math.nan, math.inf, -math.inf)
OUT_OF_RANGE = [("temperature", -1), ("top_p", 0), ("top_p", 1.5), ("min_p", 2), ("repetition_penalty", 0)]

BAD = [
    ("input", {}),
    ("prompt", {"prompt": ""}),
    ("prompt", {"prompt": "word " * 9000}),
    ("prompt", HELLO | {"max_new_tokens": 2**32 - 1}),
    ("tokens", {"tokens": {}}),
    ("tokens", {"tokens": {"ids": [1, 49152]}}),
    ("tokens", {"tokens": {"ids": [1] * 8192}}),
    ("chat.messages", {"chat": {}}),
    ("chat.messages", {"chat": {"messages": [USER] * 4097}}),
    ("chat.messages[0].role", {"chat": {"messages": [{"content": "Hello"}]}}),
    ("chat.messages[1].role", {"chat": {"messages": [USER, {"role": "user<|im_end|>"}]}}),
    ("chat.template_arguments", {"chat": {"messages": [USER], "template_arguments": {"chat_template": "x"}}}),
    ("chat.template_arguments", {"chat": {"messages": [USER], "template_arguments": {"a": "x" * 70000}}}),
    ("request_id", HELLO | {"request_id": "a\nb"}),
    ("request_id", HELLO | {"request_id": "é"}),
    ("request_id", HELLO | {"request_id": "x" * 257}),
    ("cache_salt", HELLO | {"cache_salt": "é" * 129}),
    ("keep_last_prompt_tokens", HELLO | {"keep_last_prompt_tokens": 0}),
    ("output.top_logprobs", HELLO | {"output": {"top_logprobs": 21}}),
    ("stopping.strings", HELLO | {"stopping": {"strings": [""]}}),
    ("stopping.strings", HELLO | {"stopping": {"strings": ["x"] * 65}}),
    ("stopping.strings", HELLO | {"stopping": {"strings": ["é" * 513]}}),
    ("stopping.token_ids", HELLO | {"stopping": {"token_ids": [49152]}}),
    ("stopping.token_ids", HELLO | {"stopping": {"token_ids": range(1025)}}),
    ("stopping.min_new_tokens", HELLO | {"max_new_tokens": 2, "stopping": {"min_new_tokens": 3}}),
    ("sampling.logit_bias", HELLO | {"sampling": {"logit_bias": {49152: 1}}}),
    ("sampling.logit_bias", HELLO | {"sampling": {"logit_bias": dict.fromkeys(range(1025), 1)}}),
    *[("sampling.logit_bias", HELLO | {"sampling": {"logit_bias": {1: value}}}) for value in NOT_FINITE],
    *[(f"sampling.{name}", HELLO | {"sampling": {name: value}}) for name in FLOATS for value in NOT_FINITE],
    *[(f"sampling.{name}", HELLO | {"sampling": {name: value}}) for name, value in OUT_OF_RANGE],
]


@pytest.mark.parametrize(("field", "fields"), BAD, ids=[field for field, _ in BAD])
def test_a_bad_field_is_named_and_never_queued(tiny, field, fields):
    for call in (tiny.submit(**fields), tiny.stream(**fields)):
        assert call.code().name == "INVALID_ARGUMENT"
        assert call.details().startswith(f"{field} ")
        assert len(call.details()) < 200
        assert "slotline-request-id" not in dict(call.initial_metadata())
        details = error_details_pb2.BadRequest()
        assert any(detail.Unpack(details) for detail in rpc_status.from_call(call).details)
        assert details.field_violations[0].field == field


def test_another_models_name(tiny):
    with refused("NOT_FOUND", "'tiny'") as caught:
        tiny.generate(model="big\n" * 100_000, **HELLO)
    assert len(caught.value.details()) < 200
    assert tiny.generate(model="tiny", max_new_tokens=1, **HELLO).model == "tiny"


def test_a_pool_of_256_slots(tiny_folder):
    with serve(tiny_folder, "--kv-slots", 256) as server:
        assert server.health().model.context_length == 256
        assert len(server.generate(tokens={"ids": [7] * 255}, max_new_tokens=1).token_ids) == 1
        for length in (256, 300):
            with refused("INVALID_ARGUMENT", f"has {length} tokens", "context length is 256"):
                server.generate(tokens={"ids": [7] * length}, max_new_tokens=1)
        answer = server.generate(stopping={"ignore_eos": True}, **HELLO)
        assert (len(answer.token_ids), answer.finish_reason) == (255, pb.FINISH_REASON_LENGTH)


@pytest.mark.parametrize("text", ["word " * 600_000, "龘" * 1_000_000], ids=["ascii", "cjk"])
def test_three_megabytes_are_refused_before_they_are_tokenized(tiny, monkeypatch, text):
    monkeypatch.setattr(tiny.server.generator.model.tokenizer, "encode", None)
    bystander = tiny.stream(request_id="bystander", **ENDLESS)
    next(bystander)
    for fields in ({"prompt": text}, {"chat": {"messages": [{"role": "user", "content": text}]}}):
        with refused("INVALID_ARGUMENT", "has 3000000 bytes", "1048576"):
            tiny.generate(**fields)
        with refused("INVALID_ARGUMENT", "has 3000000 bytes"):
            tiny.tokenizer.Tokenize(tokenizer_pb2.TokenizeRequest(**fields))
    assert tiny.abort("bystander").aborted


def test_health_answers_while_a_long_prompt_is_tokenized(tiny):
    call = tiny.submit(request_id="long", prompt="word 123 " * 110_000)
    answers = 0
    while not call.done():
        tiny.health()
        answers += live_call(tiny, "long") is not None
    assert call.code().name == "INVALID_ARGUMENT"
    assert answers > 3


def test_a_message_over_16_mib(tiny):
    with refused("RESOURCE_EXHAUSTED"):
        tiny.generate(prompt="x" * (17 << 20))


def test_text_without_a_tokenizer(bare):
    assert not bare.health().model.has_chat_template
    for fields in (HELLO, {"chat": {"messages": [USER]}}, ENDLESS | {"stopping": {"strings": ["x"]}}):
        with refused("FAILED_PRECONDITION", "--tokenizer"):
            bare.generate(**fields)
    with refused("FAILED_PRECONDITION", "--tokenizer"):
        bare.tokenizer.Detokenize(tokenizer_pb2.DetokenizeRequest(token_ids=[1]))
    answer = joined(bare.stream(max_new_tokens=3, output={"logprobs": True}, **ENDLESS))
    assert (answer.text, len(answer.token_ids), len(answer.logprobs)) == ("", 3, 3)
