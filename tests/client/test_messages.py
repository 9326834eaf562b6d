import numpy as np
import pytest
from slotline.client._messages import KEYWORDS, GenerateOptions, generate_request
from slotline.v1 import inference_pb2 as pb

HELLO = [{"role": "user", "content": "Hello"}]


def test_every_field_of_the_contract_has_its_own_typed_keyword():
    fields = sum(
        len(f.message_type.fields) if f.message_type else 1 for f in pb.GenerateRequest.DESCRIPTOR.fields
    )
    assert len(KEYWORDS) == fields - 3  # the three kinds of input are positional
    assert set(KEYWORDS) == set(GenerateOptions.__annotations__)


def test_keywords_reach_their_fields_and_zeros_are_kept():
    options = {"request_id": "a", "max_new_tokens": 0, "temperature": 0, "seed": 0, "top_p": None}
    options |= {"logit_bias": {5: -1}, "stop": "end", "stop_token_ids": [3], "top_logprobs": 2}
    assert generate_request(HELLO, options | {"template_arguments": {"think": False}}) == pb.GenerateRequest(
        request_id="a",
        chat={"messages": HELLO, "template_arguments": {"think": False}},
        max_new_tokens=0,
        sampling={"temperature": 0, "seed": 0, "logit_bias": {5: -1}},
        stopping={"strings": ["end"], "token_ids": [3]},
        output={"top_logprobs": 2},
    )


def test_schemas_may_be_dicts_and_choices_a_list():
    tools = [{"name": "f", "parameters_json_schema": {"type": "object"}}, pb.Tool(name="g")]
    request = generate_request(HELLO, {"tools": tools, "json_schema": {"type": "null"}})
    assert [tool.parameters_json_schema for tool in request.chat.tools] == ['{"type": "object"}', ""]
    assert request.constraint.json_schema == '{"type": "null"}'
    assert generate_request(request, {"choices": ("a", "b")}).constraint.choices.options == ["a", "b"]


@pytest.mark.parametrize(
    ("input", "field"),
    [("", "prompt"), ([], "tokens"), (np.arange(3), "tokens"), ([pb.ChatMessage(role="user")], "chat")],
)
def test_the_input_chooses_its_field(input, field):
    assert generate_request(input, {}).WhichOneof("input") == field


def test_keywords_override_a_copy_of_a_whole_request():
    whole = pb.GenerateRequest(prompt="a", priority=3, stopping={"strings": ["old"], "ignore_eos": True})
    request = generate_request(whole, {"stop": ["new"], "priority": 0})
    assert (request.priority, request.stopping.strings, request.stopping.ignore_eos) == (0, ["new"], True)
    assert (whole.request_id, whole.stopping.strings) == ("", ["old"])


@pytest.mark.parametrize(
    ("input", "options", "complaint"),
    [
        ("a", {"max_tokens": 3}, "unknown keyword 'max_tokens'.*max_new_tokens"),
        ("a", {"continue_final_message": True}, "needs a list of chat messages"),
        ("a", {"top_k": -1}, "top_k: "),
        ("a", {"regex": "a", "choices": ["a"]}, "one constraint, not regex and choices"),
        ("a", {"choices": "yes"}, "choices: expected a list"),
        (["a", "b"], {}, "one string"),
        (b"ab", {}, "one string"),
        (HELLO[0], {}, "one string"),
    ],
)
def test_mistakes_are_named(input, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        generate_request(input, options)
