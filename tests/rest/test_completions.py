"""/v1/completions, through the official client."""

import math

import pytest

from tests.rest.helpers import MODEL, serve_http

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls this route

SKY = "The sky is"


def complete(web, prompt=SKY, **fields):
    return web.openai.completions.create(model=MODEL, prompt=prompt, **fields)


def texts(completion):
    assert [choice.index for choice in completion.choices] == list(range(len(completion.choices)))
    return [choice.text for choice in completion.choices]


def test_the_defaults_are_sixteen_tokens_and_the_checkpoints_sampling(web):
    completion, expected = complete(web), web.grpc.generate(prompt=SKY, max_new_tokens=16)
    assert texts(completion) == [expected.text]
    assert (completion.object, completion.model) == ("text_completion", MODEL)
    assert (completion.choices[0].finish_reason, completion.choices[0].logprobs) == ("length", None)
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 16, 19)
    assert completion.id == f"cmpl-{completion._request_id}"


def test_a_prompt_is_text_or_ids_alone_or_in_a_batch(web):
    prompts = [SKY, "One, two"]
    ids = [web.tokenize(prompt) for prompt in prompts]
    alone = [texts(complete(web, prompt, max_tokens=4))[0] for prompt in prompts]
    assert alone[0] != alone[1]
    assert texts(complete(web, prompts, max_tokens=4)) == texts(complete(web, ids, max_tokens=4)) == alone
    assert texts(complete(web, ids[0], max_tokens=4)) == alone[:1]


def test_choices_follow_their_prompt_with_consecutive_seeds(web):
    prompts = [SKY, "One, two"]
    completion = complete(web, prompts, n=2, seed=-1, max_tokens=4)
    expected = [
        web.grpc.generate(prompt=prompt, max_new_tokens=4, sampling={"seed": seed}).text
        for prompt in prompts
        for seed in (2**64 - 1, 0)
    ]
    assert texts(completion) == expected
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (6, 16)


def test_several_choices_are_sampled_unless_the_temperature_is_zero(web):
    assert len(set(texts(complete(web, n=3, max_tokens=6)))) == 3
    assert len(set(texts(complete(web, n=3, max_tokens=6, temperature=0)))) == 1


def test_a_stream_equals_the_whole_answer(web):
    fields = {"prompt": [SKY, "🦒 龘"], "n": 2, "seed": 3, "max_tokens": 5, "echo": True, "logprobs": 2}
    whole = complete(web, **fields)
    *chunks, last = complete(web, **fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for expected in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == expected.index]
        assert "".join(part.text for part in parts) == expected.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for column in ("tokens", "text_offset", "token_logprobs"):
            joined = [value for part in parts for value in getattr(part.logprobs, column)]
            assert joined == pytest.approx(getattr(expected.logprobs, column), abs=1e-4)


@pytest.mark.parametrize("wrap", [str, lambda stop: ["never", stop]])
def test_a_stop_is_one_string_or_several(web, wrap):
    (text,) = texts(complete(web))
    choice = complete(web, stop=wrap(text[20:26])).choices[0]
    assert (choice.text, choice.finish_reason) == (text[:20], "stop")


def test_bias_eos_and_the_extras_that_put_it_off(web):
    def run(**extras):
        completion = complete(web, max_tokens=5, logit_bias={"2": 100}, extra_body=extras)
        return completion.choices[0].finish_reason, completion.usage.completion_tokens, texts(completion)[0]

    assert run() == ("stop", 1, "")
    assert run(min_tokens=3)[:2] == ("stop", 4)
    assert run(ignore_eos=True) == ("length", 5, "")
    assert run(ignore_eos=True, skip_special_tokens=False) == ("length", 5, "<|im_end|>" * 5)
    assert run(ignore_eos=True, stop_token_ids=[2]) == ("stop", 1, "")


@pytest.mark.parametrize("prompt", [SKY, "<|im_start|>naïve 🦒 龘 end"])
def test_offsets_place_each_token_in_the_text(web, prompt):
    choice = complete(web, prompt, echo=True, logprobs=0, max_tokens=4).choices[0]
    table = choice.logprobs
    assert choice.text.startswith(prompt)
    assert len(table.tokens) == len(web.tokenize(prompt)) + 4
    assert table.text_offset == sorted(table.text_offset)
    for token, offset in zip(table.tokens, table.text_offset, strict=True):
        assert token.startswith("bytes:\\x") or choice.text.startswith(token, offset)
    assert [list(top) for top in table.top_logprobs[1:]] == [[token] for token in table.tokens[1:]]


def test_echo_alone_and_of_a_prompt_that_was_cut(web):
    assert texts(complete(web, echo=True, max_tokens=0)) == [SKY]
    assert texts(complete(web, web.tokenize(SKY), echo=True, max_tokens=0)) == [SKY]
    assert texts(complete(web, echo=True, max_tokens=0, extra_body={"truncate_prompt_tokens": 2})) == [
        " sky is"
    ]


def test_the_request_that_lm_evaluation_harness_sends(web):
    """It scores a continuation from the columns between its context and the one new token."""
    context = web.tokenize(SKY)
    greedy = list(web.grpc.generate(tokens={"ids": context}, max_new_tokens=3).token_ids)
    prompts = [context + greedy, context + web.tokenize(" blue 🦒")]
    fields = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    choices = web.post("/v1/completions", model=MODEL, prompt=prompts, **fields)["choices"]

    for ids, choice, is_greedy in zip(prompts, choices, (True, False), strict=True):
        scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert (scores[0], tops[0]) == (None, None)
        scored = web.grpc.generate(tokens={"ids": ids}, max_new_tokens=0, output={"prompt_logprobs": True})
        assert scores[1:-1] == pytest.approx([entry.logprob for entry in scored.prompt_logprobs], abs=1e-4)
        best = [max(top.values()) for top in tops[len(context) : -1]]
        assert (scores[len(context) : -1] == best) == is_greedy


def test_logprobs_stay_finite_under_top_k_1(web):
    table = (
        complete(web, logprobs=5, temperature=1, max_tokens=3, extra_body={"top_k": 1}).choices[0].logprobs
    )
    assert [len(top) for top in table.top_logprobs] == [5] * 3
    assert all(
        -9999 < value <= 0 and math.isfinite(value) for top in table.top_logprobs for value in top.values()
    )


def test_cached_tokens_are_counted_under_their_salt(web):
    def cached(salt):
        usage = complete(web, list(range(50, 70)), max_tokens=1, extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 19, 0]


def test_the_model_is_listed(web):
    (card,) = web.openai.models.list()
    assert (card.id, card.object, card.max_model_len) == (MODEL, "model", 8192)
    assert web.openai.models.retrieve(MODEL) == card


def test_a_bos_that_the_tokenizer_adds_is_scored_from_but_not_echoed(small_folder):
    with serve_http(small_folder, "--kv-slots", 256) as web:
        choice = complete(web, echo=True, logprobs=0, max_tokens=0).choices[0]
        without = complete(web, max_tokens=0, extra_body={"add_special_tokens": False})
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert (choice.text, tokens[0], without.usage.prompt_tokens) == (SKY, "<s>", len(tokens) - 1)
    pieces = [SKY[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)]
    assert pieces == ["", tokens[1].lstrip(), *tokens[2:]]


def test_offsets_hold_where_sentencepiece_adds_or_drops_a_space(small_folder):
    with serve_http(small_folder, "--kv-slots", 256) as web:
        for prompt in (" the sky is", "  the sky", " the</s> sky is", "<s> the sky"):
            choice = complete(web, prompt, echo=True, logprobs=0, max_tokens=0).choices[0]
            tokens, offsets = choice.logprobs.tokens[1:], choice.logprobs.text_offset[1:]
            ends = [*offsets[1:], None]
            assert [prompt[start:end] for start, end in zip(offsets, ends, strict=True)] == tokens
