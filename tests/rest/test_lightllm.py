"""LightLLM's routes."""

import pytest
from slotline.server.generation import pacer

SKY = "The sky is"


def generate(web, inputs=SKY, **parameters):
    return web.post("/generate", inputs=inputs, parameters=parameters)


def stream(web, inputs=SKY, **parameters):
    events = web.events("/generate_stream", inputs=inputs, parameters=parameters)
    assert [event["finished"] for event in events] == [False] * (len(events) - 1) + [True]
    assert all(event["finish_reason"] is None for event in events[:-1])
    return [event["token"] for event in events], events[-1]["finish_reason"]


def test_the_defaults_are_sixteen_greedy_tokens(web):
    text = web.grpc.generate(prompt=SKY, max_new_tokens=16).text
    expected = {
        "generated_text": [text],
        "finish_reason": "length",
        "prompt_tokens": 3,
        "count_output_tokens": 16,
    }
    assert web.post("/generate", inputs=SKY) == expected
    assert generate(web, web.tokenize(SKY), temperature=5.0, top_p=0.9, top_k=-1) == expected


def test_do_sample_alone_samples(web):
    assert generate(web, do_sample=True, seed=-1) != generate(web, do_sample=True, seed=-1)


def test_several_answers_come_as_lists(web):
    answer = generate(web, do_sample=True, n=2, best_of=2, max_new_tokens=4)
    assert len(set(answer["generated_text"])) == 2
    assert (answer["finish_reason"], answer["count_output_tokens"]) == (["length"] * 2, [4, 4])


@pytest.mark.parametrize("merged", [False, True])
def test_each_token_has_its_own_event_even_when_deltas_merge(web, monkeypatch, merged):
    if merged:  # All tokens but the first come in the last delta.
        monkeypatch.setattr(pacer.Pacer, "release", lambda self: None)
    tokens, reason = stream(web, return_details=True)
    expected = web.grpc.generate(prompt=SKY, max_new_tokens=16, output={"logprobs": True})
    assert [(token["id"], token["text"]) for token in tokens] == [
        (e.token_id, e.text) for e in expected.logprobs
    ]
    assert [token["logprob"] for token in tokens] == pytest.approx(
        [e.logprob for e in expected.logprobs], abs=1e-4
    )
    assert ([token["count_output_tokens"] for token in tokens], reason) == (list(range(1, 17)), "length")
    assert [token["text"] for token in generate(web, return_details=True)["tokens"]] == [
        t["text"] for t in tokens
    ]


def test_a_stop_string_never_leaks_and_its_last_token_carries_the_finish(web):
    (text,) = generate(web)["generated_text"]
    stop = text[20:36]
    tokens, reason = stream(web, stop_sequences=stop)
    expected = web.grpc.generate(prompt=SKY, max_new_tokens=16, stopping={"strings": [stop]})
    assert [token["id"] for token in tokens] == list(expected.token_ids)
    assert ("".join(token["text"] for token in tokens), reason) == (text[:20], "stop")
    assert generate(web, stop_sequences=["", stop])["generated_text"] == [text[:20]]

    held, _ = stream(web, stop_sequences=[stop + "never", text[-3:] + "never"])
    assert "".join(token["text"] for token in held) == text


def test_a_character_comes_with_the_token_that_completes_it(web):
    ids = web.tokenize("龘")
    tokens, _ = stream(web, ids[:-1], max_new_tokens=1, logit_bias={ids[-1]: 100})
    assert [token["text"] for token in tokens] == ["龘"]


def test_eos_stop_ids_and_the_least_length(web):
    eos = {"logit_bias": {2: 100}}
    ((token,), reason) = stream(web, **eos)
    assert (token["id"], token["text"], token["special"], reason) == (2, "", True, "stop")
    assert generate(web, **eos, min_new_tokens=3)["count_output_tokens"] == 3
    assert generate(web, **eos, ignore_eos=True)["count_output_tokens"] == 16
    assert generate(web, **eos, ignore_eos=True, stop_sequences=[[2]])["count_output_tokens"] == 1


def test_constraints(web):
    assert generate(web, regular_constraint="yes|no")["generated_text"] in (["yes"], ["no"])
    for schema in ({"const": [1]}, '{"const": [1]}'):
        [text] = generate(web, guided_json=schema, max_new_tokens=200)["generated_text"]
        assert "".join(text.split()) == "[1]"


def test_an_error_also_has_lightllms_message(web):
    content = web.http.post("/generate", json={"inputs": ""}).json()
    assert content["message"] == content["error"]["message"] == "inputs has no tokens; at least one is needed"
