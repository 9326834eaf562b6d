"""Values, stops and shown schemas, with a model that writes what each test needs."""

import json

import pydantic
import pytest
from slotline.v1 import inference_pb2 as pb

from tests import scripted
from tests.rest.helpers import MODEL, Web
from tests.serving import serve
from tests.tool_templates import TEMPLATES

CHAT = "/v1/chat/completions"
SCRIPTS = {
    "": '{"a":"One. Two."}',
    "invoice": '{\n  "name": "M\\u00fcller",\n  "amount": 257.21\n}\n',
    "meeting": '{"start":1,"end":2}',
    "colour": '"\\u001b[0m"',
    "weather": '<tool_call>\n{"name": "book", "arguments": { "start": 1, "end": 2 }}\n</tool_call>',
    "dialogue": "Yes.<|im_start|>user Why?",
    "animal": "é🦒 no",
}
NUMBER, STRING = {"type": "number"}, {"type": "string"}
SPAN = {"type": "object", "properties": {"end": NUMBER, "start": NUMBER}, "additionalProperties": False}
BOOK = {"type": "function", "function": {"name": "book", "parameters": SPAN}}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = scripted.build(tmp_path_factory.mktemp("scripted"), SCRIPTS, TEMPLATES["hermes"])
    flags = ("--device", "cpu", "--dtype", "float32", "--http", "127.0.0.1:0", "--served-name", MODEL)
    with serve(folder, *flags) as server:
        yield Web(server)


def about(cue):
    return [{"role": "user", "content": f"The {cue}"}]


def under(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **fields}}


def ask(web, cue, **fields):
    [choice] = web.post(CHAT, **{"messages": about(cue), "max_tokens": 60, **fields})["choices"]
    return choice["message"]["content"], choice["finish_reason"]


@pytest.mark.parametrize(
    ("cue", "format"),
    [
        ("invoice", {"type": "json_object"}),
        (
            "invoice",
            under({"properties": {"name": STRING, "amount": NUMBER}, "required": ["name", "amount"]}),
        ),
        ("meeting", under(SPAN)),
        ("colour", under({"const": "\x1b[0m"})),
    ],
)
def test_a_constraint_leaves_a_right_answer_as_it_is(web, cue, format):
    assert ask(web, cue, response_format=format) == (SCRIPTS[cue], "stop")


@pytest.mark.parametrize("stop", [[], ["</tool_call>"]])
def test_so_does_a_required_call(web, stop):
    body = {"messages": about("weather"), "tools": [BOOK], "tool_choice": "required", "max_tokens": 60}
    [choice] = web.post(CHAT, **body, stop=stop)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"start": 1, "end": 2}
    assert choice["finish_reason"] == ("stop" if stop else "tool_calls")


@pytest.mark.parametrize("temperature", [0, 2])
@pytest.mark.parametrize("space", [" " * 8, "\n" * 2])
@pytest.mark.parametrize("tool", [False, True])
def test_no_bias_makes_whitespace_endless(web, temperature, space, tool):
    [token] = web.tokenize(space)
    schema = {"properties": {"a": {"const": [1]}}, "type": "object", "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    fields = {"response_format": under(schema)}
    if tool:
        fields = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "f"}}}
    fields |= {"logit_bias": {token: 100}, "temperature": temperature, "seed": 0, "max_tokens": 800}
    answer = web.post(CHAT, messages=about("text"), **fields)
    assert answer["usage"]["completion_tokens"] > 2 * 40 / len(space)  # The bias took effect.
    assert answer["choices"][0]["finish_reason"] == ("tool_calls" if tool else "stop")


@pytest.mark.parametrize(
    ("cue", "stop", "text"),
    [
        ("text", ".", '{"a":"One'),
        ("text", "}", '{"a":"One. Two."'),
        ("invoice", "}\n", SCRIPTS["invoice"][:-2]),
    ],
)
def test_half_an_object_is_not_called_a_stop(web, cue, stop, text):
    fields = {"response_format": {"type": "json_object"}, "stop": stop, "max_tokens": 60}
    assert ask(web, cue, **fields) == (text, "length")
    *_, last = web.openai.chat.completions.create(model=MODEL, messages=about(cue), stream=True, **fields)
    assert last.choices[0].finish_reason == "length"
    assert (
        web.post("/v1/completions", prompt=f"The {cue}", **fields)["choices"][0]["finish_reason"] == "length"
    )


@pytest.mark.parametrize("details", [False, True])
@pytest.mark.parametrize(
    ("regex", "stop", "reason"),
    [
        ("é🦒.*", " ", "stop"),
        ("é🦒.*", "🦒", "length"),
        ("é.*", "🦒", "stop"),
        ("é🦒 n.?", "o", "stop"),  # inside a token
        ("é🦒 no", "o", "length"),
        ("é🦒.*", [" no"], "stop"),
        ("é🦒 no", [" no"], "length"),
    ],
)
def test_a_stop_after_the_constraint_is_met_is_a_stop(web, regex, stop, reason, details):
    stop = stop if isinstance(stop, str) else web.tokenize(*stop)
    parameters = {"regular_constraint": regex, "stop_sequences": [stop], "return_details": details}
    assert web.post("/generate", inputs="The animal", parameters=parameters)["finish_reason"] == reason


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|im_start|>", "Yes."), (".<|im_start|>user", "Yes"), ("<|im_start|>system", "Yes.user Why?")],
)
def test_a_stop_string_may_spell_a_special_token(web, stop, text):
    assert ask(web, "dialogue", stop=stop) == (text, "stop")
    answer = web.grpc.generate(prompt="The dialogue", stopping={"strings": [stop]})
    assert (
        (answer.finish_reason == pb.FINISH_REASON_STOP) == (answer.stop_string == stop) == ("Why" not in text)
    )


class Meeting(pydantic.BaseModel):
    start: int = pydantic.Field(description="When the meeting begins")
    end: int


def test_the_model_sees_a_response_format_but_not_a_constraint(web):
    """Only the description has the cue."""
    answer = web.openai.chat.completions.parse(model=MODEL, messages=about("text"), response_format=Meeting)
    assert answer.choices[0].message.parsed == Meeting(start=1, end=2)
    assert ask(web, "text", response_format=under({}, description="A meeting"))[0] == SCRIPTS["meeting"]

    constraint = {"json_schema": '{"description": "A meeting"}'}
    assert web.grpc.generate(chat={"messages": about("text")}, constraint=constraint).text == SCRIPTS[""]
