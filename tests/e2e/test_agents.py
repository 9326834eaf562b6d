"""An agent's loop through a real server, on every template. The model is a scripted one."""

import json
from os.path import commonprefix

import pytest
from slotline.client import Client
from slotline.v1 import inference_pb2 as pb

from tests import scripted
from tests.dialects import DIALECTS
from tests.serving import joined, serve

ARGUMENTS = {"code": "  x = 1\n", "version": "1.10", "dry": False, "options": {"n": [2]}}
_TYPES = {"code": "string", "version": "string", "dry": "boolean", "options": "object"}
_EDIT = {"type": "object", "properties": {key: {"type": kind} for key, kind in _TYPES.items()}}
_PICK = {"type": "object", "properties": {"side": {"enum": ["left"]}}, "required": ["side"]}
TOOLS = [
    {"name": "edit", "description": "Edits.", "parameters_json_schema": json.dumps(_EDIT)},
    {"name": "pick", "parameters_json_schema": json.dumps(_PICK | {"additionalProperties": False})},
]
# The last cue that the prompt has chooses the script.
ASK, RESULT, CHAT = (
    {"role": "user", "content": "Fix the garden"},
    "It is blue",
    {"role": "user", "content": "Hi"},
)
THOUGHT, REPORT = "Question: why?", "All done."
# These show the last answer otherwise than the script wrote it. The prompt before it is still unchanged,
# but for a `<think>` and a line break at its end.
REWRITTEN = {
    *("deepseek-r1-distill", "deepseek-v3.1"),  # drop the thought
    *("mistral", "mistral-nemo", "mistral-small-3.2"),  # show the id that the server gave the call
    *("gpt-oss", "minimax-m2", "qwen3.6"),  # spell the call in another way
    "llama-3.1",  # ends the prompt with two line breaks, which this tokenizer parts once text follows
}


@pytest.fixture(scope="module", params=DIALECTS)
def server(request, tmp_path_factory):
    dialect = DIALECTS[request.param]
    scripts = {
        "": dialect.think(THOUGHT) + dialect.before_text + REPORT,
        "garden": dialect.think("Hm") + dialect.write_calls(("edit", ARGUMENTS)) + dialect.call_end,
        "blue": dialect.think("So") + dialect.before_text + REPORT,
    }
    markers = {"special" if dialect.special else "added": dialect.markers.split()}
    folder = tmp_path_factory.mktemp("agent")
    scripted.build(
        folder,
        scripts,
        dialect.template,
        eos=dialect.eos,
        ends=dialect.call_end.split(),
        common_tokens=6000,
        **markers,
    )
    (folder / "generation_config.json").write_text("{}")  # The server finds what ends a turn.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    flags = ("--device", "cpu", "--dtype", "float32", "--kv-slots", 4096)
    with serve(folder, *flags) as server, Client(server.target) as client:
        server.name, server.dialect, server.client = request.param, dialect, client
        yield server


def ask(server, messages, **options):
    """The whole answer, once the stream has proved the same. The two share their steps, to save time."""
    options = {"thinking": True, "max_new_tokens": 300} | options
    with server.client.stream(messages, **options) as stream:
        whole = server.client.generate(messages, **options)
        assert essence(joined(stream)) == essence(whole)
    return whole


def essence(answer):
    calls = [(call.name, json.loads(call.arguments_json)) for call in answer.tool_calls]
    return answer.reasoning, answer.text, calls, answer.finish_reason, answer.usage.reasoning_tokens


def turn(answer, result):
    said = {"role": "assistant", "content": answer.text, "reasoning": answer.reasoning}
    results = [{"role": "tool", "tool_call_id": call.id, "content": result} for call in answer.tool_calls]
    return [said | {"tool_calls": answer.tool_calls}, *results]


def test_a_tool_loop(server):
    thinks = bool(server.dialect.thought)
    first = ask(server, [ASK], tools=TOOLS)
    assert essence(first)[:4] == ("Hm" * thinks, "", [("edit", ARGUMENTS)], pb.FINISH_REASON_TOOL_CALLS)
    second = ask(server, [ASK, *turn(first, RESULT)], tools=TOOLS)
    assert essence(second)[:4] == ("So" * thinks, REPORT, [], pb.FINISH_REASON_EOS)


def test_a_forced_call(server):
    thinks, forced = bool(server.dialect.thought), {"require_tool_call": True, "single_tool_call": True}
    willing = ask(server, [ASK], tools=TOOLS, **forced)
    assert essence(willing)[:3] == ("Hm" * thinks, "", [("edit", ARGUMENTS)])
    unwilling = ask(server, [CHAT], tools=TOOLS, allowed_tools=["pick"], **forced)
    assert essence(unwilling)[:4] == (
        THOUGHT * thinks,
        "",
        [("pick", {"side": "left"})],
        pb.FINISH_REASON_TOOL_CALLS,
    )


def test_ten_turns_find_all_that_the_template_leaves_unchanged_in_the_cache(server):
    messages, before, length = [{"role": "system", "content": "Be brief."}, ASK], [], 0
    for number in range(10):
        options = {"tools": TOOLS, "thinking": True}
        prompt = list(server.client.tokenize(messages, **options).token_ids)
        answer = server.client.generate(messages, cache_salt="loop", max_new_tokens=300, **options)
        unchanged = len(commonprefix([before, prompt]))  # noqa: RUF071
        assert answer.usage.cached_prompt_tokens == unchanged
        assert unchanged >= (length - 2 if server.name in REWRITTEN else len(before))
        messages += turn(answer, f"Failure {number}")
        before, length = [*prompt, *answer.token_ids[:-1]], len(prompt)


def test_the_thought_is_counted_and_apart_from_stops_and_constraints(server):
    if not server.dialect.thought:
        answer = ask(server, [CHAT], reasoning_effort="high", max_reasoning_tokens=0)
        assert essence(answer) == ("", REPORT, [], pb.FINISH_REASON_EOS, 0)
        return
    answer = ask(server, [CHAT], stop=["Question:", "\n\n", "final", "."])
    assert (answer.reasoning, answer.text, answer.stop_string) == (THOUGHT, "All done", ".")
    count = answer.usage.reasoning_tokens
    thought = server.client.detokenize(answer.token_ids[:count], keep_special_tokens=True).text
    assert thought.endswith(("</think>", "<channel|>", "<|end|>"))

    cut = ask(server, [CHAT], max_new_tokens=count - 3)
    assert cut.reasoning and THOUGHT.startswith(cut.reasoning)
    assert essence(cut)[1:] == ("", [], pb.FINISH_REASON_LENGTH, count - 3)

    assert essence(ask(server, [CHAT], choices=["Yes"]))[:4] == (THOUGHT, "Yes", [], pb.FINISH_REASON_EOS)
    limited = ask(server, [CHAT], choices=["Yes"], max_reasoning_tokens=count - 3)
    assert essence(limited) == (cut.reasoning, "Yes", [], pb.FINISH_REASON_EOS, count - 2)
    limited = ask(server, [CHAT], max_reasoning_tokens=count - 3, max_new_tokens=count + 2)
    assert (limited.reasoning, limited.usage.reasoning_tokens) == (cut.reasoning, count - 2)

    prompt = server.client.tokenize([CHAT], thinking=True).token_ids
    raw = server.client.generate(list(prompt), max_new_tokens=300)
    assert (raw.reasoning, raw.usage.reasoning_tokens, THOUGHT in raw.text) == ("", 0, True)
