import json
import re
import threading
from contextlib import nullcontext
from unittest import mock

import jsonschema
import numpy as np
import pytest
from slotline.server.engine.scheduler.admission import OutputLengths
from slotline.server.text.constraints import trial
from slotline.server.text.constraints.matcher import Matcher
from slotline.v1 import inference_pb2 as pb

from tests import folders
from tests.e2e.helpers import ENDLESS, Steps, live_call, refused
from tests.schemas import SCHEMAS
from tests.serving import PATIENCE, joined, serve, wait_until

EOS, OTHER_EOS, BOS = 2, 5, 1
PIECES = 330


def ask(server, method="generate", seed=0, bias=None, **fields):
    sampling = {"temperature": 1.5, "seed": seed, "logit_bias": bias or {}}
    return getattr(server, method)(
        **{"prompt": "Answer:", "max_new_tokens": 400, **fields}, sampling=sampling
    )


def token_of(server, text):
    return server.server.generator.model.tokenizer.wrapped.convert_tokens_to_ids(text)


@pytest.fixture(scope="module")
def _small(tmp_path_factory):
    """SentencePiece, two EOS ids, ids that the tokenizer lacks, and a pool that soon runs out."""
    folder = folders.save_llama(
        tmp_path_factory.mktemp("small"), vocab_size=384, eos_token_id=[EOS, OTHER_EOS]
    )
    folders.add_sentencepiece(folder)
    with serve(folder, "--device", "cpu", "--kv-slots", 512) as server:
        yield server


@pytest.fixture
def small(_small):
    yield _small
    _small.wait_until_idle()


def test_200_hot_samples_satisfy_a_dozen_schemas(tmp_path):
    # The model has only the first of SmolLM2's tokens, every byte among them, which makes sampling cheap.
    folder = folders.add_smol_tokenizer(folders.save_llama(tmp_path, vocab_size=2048))
    schemas = [SCHEMAS[seed % len(SCHEMAS)] for seed in range(200)]
    with serve(folder, "--device", "cpu", "--kv-slots", 32768) as server:
        # Left alone, a random model would hardly ever close a string.
        bias = {token_of(server, text): push for text, push in {'"': 9, "}": 5, "]": 3, ",": 2}.items()}
        calls = [
            ask(server, "submit", seed, bias, prompt="a", constraint={"json_schema": json.dumps(schema)})
            for seed, schema in enumerate(schemas)
        ]
        answers = [call.result() for call in calls]
    for answer, schema in zip(answers, schemas, strict=True):
        assert answer.finish_reason == pb.FINISH_REASON_EOS, answer.text
        jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())
        assert not re.search(r"\s{41}", re.sub(r'"(\\.|[^"\\])*"', '""', answer.text))
    assert len({answer.text for answer in answers}) > 150


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]{2}\n(é|🦒)"}, r"[0-9]{3}/[a-c]{2}\n(é|🦒)"),
        ({"regex": "^ [ab] $"}, " [ab] "),
        ({"choices": {"options": ["a.b", "a", '"\\\n', " 龘🦒", "</s>", ""]}}, r'a\.b|a|"\\\n| 龘🦒|</s>|'),
        ({"lark_grammar": '\ufeffstart: "(" N ("+" N)~0..2 ")"\r\nN: /[0-9]/\r\n\r\n'}, r"\(\d(\+\d){0,2}\)"),
        ({"lark_grammar": '%llguidance {"no_forcing": false}\nstart: "one two"'}, "one two"),
        (
            {"json_schema": '\ufeff{"const": [1, 2], "x-guidance": {"item_separator": ";"}}\r\n'},
            r"\s*\[\s*1\s*,\s*2\s*\]\s*",
        ),
    ],
)
def test_each_kind_is_obeyed_and_streams_the_same(small, constraint, pattern):
    # After BOS alone, SentencePiece's first space would be dropped from the text.
    for seed in range(6):
        fields = {"seed": seed, "constraint": constraint, "prompt": ""}
        whole, streamed = ask(small, **fields), joined(ask(small, "stream", **fields))
        assert whole.finish_reason == pb.FINISH_REASON_EOS
        assert re.fullmatch(pattern, whole.text)
        assert (streamed.text, streamed.token_ids) == (whole.text, whole.token_ids)


@pytest.mark.parametrize("eos", [EOS, OTHER_EOS])
def test_every_eos_id_ends_the_answer_once_it_is_whole(small, eos):
    answer = ask(small, bias={eos: 1000}, constraint={"regex": "[0-9]{4,}"})
    assert (len(answer.text), answer.token_ids[-1], answer.finish_reason) == (4, eos, pb.FINISH_REASON_EOS)


def test_no_bias_brings_in_a_token_without_text(small):
    bias = dict.fromkeys([0, BOS, token_of(small, "<0xFF>"), *range(PIECES, 384)], 1e9)
    answer = ask(small, bias=bias, constraint={"regex": "(?s).{20}"})
    assert (len(answer.text), answer.finish_reason) == (20, pb.FINISH_REASON_EOS)
    assert not bias.keys() & set(answer.token_ids)


def test_a_stop_id_may_end_a_whole_answer(small):
    answer = ask(small, bias={BOS: 1000}, constraint={"regex": "[0-9]{4,}"}, stopping={"token_ids": [BOS]})
    assert (len(answer.text), answer.token_ids[-1], answer.finish_reason) == (4, BOS, pb.FINISH_REASON_STOP)


def test_an_answer_that_is_cut_short_says_so(small):
    constraint = {"regex": "[0-9]{9},[0-9]{9}"}
    assert ask(small, constraint=constraint, max_new_tokens=3).finish_reason == pb.FINISH_REASON_LENGTH
    commas = [token_of(small, ","), token_of(small, "<0x2C>")]
    for stopping in ({"strings": [","]}, {"token_ids": commas}):
        answer = ask(small, constraint=constraint, stopping=stopping)
        assert (len(answer.text), answer.finish_reason) == (9, pb.FINISH_REASON_STOP)


def test_preemption_and_neighbours_change_no_answer(small):
    def fields(seed):
        common = {"seed": seed, "prompt": f"{seed}" * 60}
        if seed % 3 == 0:
            return common | {"max_new_tokens": 60, "stopping": {"ignore_eos": True}}
        return common | {"constraint": {"regex": f"([0-9]{{4}}-[xyz]{{{2 + seed}}}){{6}}"}}

    alone = [ask(small, **fields(seed)) for seed in range(6)]
    # Expecting each to end at once, the scheduler admits more than the pool can hold.
    hopeful = mock.patch.object(OutputLengths, "remaining", lambda _, batch, *__: np.ones(len(batch), int))
    with hopeful, Steps(small) as steps:
        steps.hold_at(1)
        calls = [ask(small, "enqueue", **fields(seed)) for seed in range(6)]
        steps.resume()
        together = [next(call) for call in calls]
    assert [answer.token_ids for answer in together] == [answer.token_ids for answer in alone]
    assert any(answer.usage.preemptions for seed, answer in enumerate(together) if seed % 3)


def test_an_aborted_answer_leaves_no_mask_behind(small):
    free = {"max_new_tokens": 20, "stopping": {"ignore_eos": True}}
    before = ask(small, **free)
    with Steps(small) as steps:
        steps.hold_at(5)
        call = ask(small, "submit", request_id="job", constraint={"regex": "[0-9]{999}"})
        steps.wait_until_held()
        aborting = small.inference.Abort.future(pb.AbortRequest(request_id="job"))
        wait_until(lambda: live_call(small, "job").aborting)
    assert aborting.result().aborted
    assert call.result().finish_reason == pb.FINISH_REASON_ABORTED
    assert call.result().text.isdigit()
    assert ask(small, **free).token_ids == before.token_ids


def test_a_mask_is_computed_between_launching_a_forward_pass_and_sampling_from_it(small):
    runner, events = small.server.engine._runner, []

    def recorded(owner, name):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *arguments: events.append(name) or original(*arguments))

    with (
        mock.patch.object(type(runner), "phase", lambda *_: nullcontext()),
        mock.patch.object(runner, "asynchronous", True),  # The engine then runs ahead, as it does on a GPU.
        recorded(runner, "forward"),
        recorded(runner, "sample"),
        recorded(Matcher, "advance"),
    ):
        assert ask(small, constraint={"regex": "[0-9]{99}"}, max_new_tokens=4).text.isdigit()
    assert events == ["forward", "sample"] + ["forward", "advance", "sample"] * 3


def schema(**keywords):
    return {"json_schema": json.dumps(keywords)}


_REF_CHAIN = {f"a{i}": {"items": {"$ref": f"#/$defs/a{i + 1}"}} for i in range(5000)} | {"a5000": {}}
BAD = {
    "has no kind": {},
    "regex is empty": {"regex": ""},
    "choices is empty": {"choices": {}},
    "not valid JSON: Expecting": {"json_schema": "{'type': 'object'}"},
    "NaN is not a JSON number": {"json_schema": '{"minimum": NaN}'},
    "must be a JSON object": {"json_schema": "[]"},
    "not a Unicode character": {"json_schema": r'{"const": "\ud800"}'},
    "nested too deeply": {"json_schema": "[" * 100_000},
    "Invalid type: strin": schema(type="strin"),
    "at '#/items/uniqueItems'": schema(items={"uniqueItems": "yes"}),
    "is greater than maximum": schema(type="integer", minimum=3, maximum=2),
    "does not exist": schema(**{"$ref": "#/$defs/absent"}),
    "does not fetch": schema(**{"$ref": "other.json"}),
    "no text that this model can write": schema(**{"$ref": "#"}),
    "schema too large": schema(
        allOf=[{"anyOf": [{"required": [f"{c}{i}"]} for c in "ab"]} for i in range(40)]
    ),
    "look-around": {"regex": "x" * 300 + "(?=a)b"},
    "lone backslash": {"regex": "a\\"},
    "unclosed group": {"regex": "(a"},
    "unknown name": {"lark_grammar": "start: absent"},
    "no start rule": {"lark_grammar": 'a: "a"'},
    "the limit is 262144": schema(description="x" * 262144),
    "the limit is 16384": {"regex": "é" * 8193},
    "the limit is 65536": {"lark_grammar": " " * 65537},
    "the limit is 4096": {"choices": {"options": ["a"] * 4097}},
    # In the server's own process, the first would overflow the stack and the second would run on and on.
    "too long a chain": schema(**{"$ref": "#/$defs/a0", "$defs": _REF_CHAIN}),
    "over 2 seconds": schema(type="string", allOf=[{"pattern": f"a.{{{i}}}b"} for i in range(50)]),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_constraint_is_refused_with_its_cause(small, cause):
    with refused("INVALID_ARGUMENT", "constraint", cause):
        ask(small, constraint=BAD[cause])


def test_a_grammar_that_fails_midway_fails_its_own_call(small):
    # Its first tokens are cheap. Then 2,500 rules are open at once, which is over llguidance's limit.
    rules = [f'r{i}: "b" "{i}"' for i in range(2500)]
    grammar = "\n".join(
        ['start: "123456" "," tail', "tail: " + "|".join(f"r{i}" for i in range(2500)), *rules]
    )
    with refused("INVALID_ARGUMENT", "constraint.lark_grammar could not be followed", "max is 2000"):
        ask(small, constraint={"lark_grammar": grammar})
    assert ask(small, constraint={"regex": "fine"}).text == "fine"


@pytest.mark.parametrize("stopping", [{"ignore_eos": True}, {"min_new_tokens": 1}])
def test_a_constraint_alone_decides_where_an_answer_may_end(small, stopping):
    with refused("INVALID_ARGUMENT", *stopping, "constraint.regex"):
        ask(small, constraint={"regex": "a"}, stopping=stopping)


def test_a_constraint_needs_a_tokenizer(bare):
    with refused("FAILED_PRECONDITION", "constraint.regex needs a tokenizer"):
        bare.generate(tokens=ENDLESS["tokens"], constraint={"regex": "a"})


def test_slow_grammars_hold_up_nothing_and_can_be_aborted(small):
    known, started, release = {"regex": "known"}, threading.Semaphore(0), threading.Event()
    ask(small, constraint=known)

    def slow_trial(*_):
        started.release()
        return release.wait(PATIENCE)

    with mock.patch.object(trial.Trials, "survives", slow_trial):
        try:
            calls = [ask(small, "submit", request_id=n, constraint={"regex": f"slow {n}"}) for n in "abc"]
            assert started.acquire(timeout=PATIENCE) and started.acquire(timeout=PATIENCE)
            wait_until(lambda: live_call(small, "a"))
            assert ask(small, constraint=known).text == "known"
            assert small.abort("a").aborted
            assert calls[0].result().finish_reason == pb.FINISH_REASON_ABORTED
        finally:
            release.set()
        assert [call.result().text for call in calls[1:]] == ["slow b", "slow c"]


def test_a_trial_process_that_was_killed_is_replaced(small):
    ask(small, constraint={"regex": "before"})
    children = small.server.generator.model.compiler._trials._idle
    assert children
    for child in children:
        child.process.kill()
        child.process.wait()
    assert ask(small, constraint={"regex": "after"}).text == "after"
