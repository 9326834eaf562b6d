"""SmolLM2-135M-Instruct's logprobs through the server, against transformers', in float32."""

import pytest
import torch
import transformers

from tests.serving import SMOL, joined, serve

TOLERANCE = 5e-4
STORY = (
    "The lighthouse keeper climbed the stairs every evening, counted 214 steps, trimmed the wick, wrote the "
    "weather in a green book. One March night the fog came in so thick that he could not see the rail. Then "
    "a bell that he had never heard before began to ring somewhere beyond the rocks. He took his coat, and"
)


@pytest.fixture(scope="module")
def check():
    """Scores the server's own output with transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    def check(prompt, answer):
        ids = prompt + list(answer.token_ids)
        with torch.no_grad():
            expected = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
        entries = [*answer.prompt_logprobs, *answer.logprobs]
        assert [entry.token_id for entry in entries] == ids[-len(entries) :]
        assert len(answer.logprobs) == len(answer.token_ids) > 0
        for entry, row in zip(entries, expected[-len(entries) :], strict=True):
            found = [entry.logprob] + [top.logprob for top in entry.top]
            assert found == pytest.approx(
                [row[entry.token_id].item(), *row.topk(3).values.tolist()], abs=TOLERANCE
            )

    return check


@pytest.fixture(scope="module")
def story():
    return transformers.AutoTokenizer.from_pretrained(SMOL).encode(STORY)


@pytest.fixture(scope="module")
def cramped():
    with serve(
        SMOL, "--device", "cpu", "--dtype", "float32", "--kv-slots", 96, "--step-tokens", 16
    ) as server:
        yield server


def request(ids, count=6, score_prompt=False, **fields):
    output = {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": score_prompt}
    return {
        "tokens": {"ids": ids},
        "max_new_tokens": count,
        "output": output,
        "stopping": {"ignore_eos": True},
    } | fields


def test_alone(smol, story, check):
    answer = smol.generate(**request(story, score_prompt=True, cache_salt="alone"))
    assert (len(answer.prompt_logprobs), answer.usage.cached_prompt_tokens) == (len(story) - 1, 0)
    check(story, answer)


def test_in_a_mixed_batch(smol, story, check):
    decoding = smol.stream(**request(story[:1], count=16))
    first = next(decoding)
    prompts = [story[3:6], story[10:27], story[20:]]
    calls = [
        smol.submit(**request(ids, score_prompt=index == 1, sampling={"temperature": index, "seed": 0}))
        for index, ids in enumerate(prompts)
    ]
    for ids, call in zip(prompts, calls, strict=True):
        check(ids, call.result())
    check(story[:1], joined([first, *decoding]))


def test_after_a_cache_hit(smol, story, check):
    smol.generate(**request(story[:40] + story[:5], count=1, cache_salt="hit"))
    answer = smol.generate(**request(story, cache_salt="hit"))
    assert answer.usage.cached_prompt_tokens == 40
    check(story, answer)


def test_chunked(cramped, story, check):
    assert len(story) > 4 * 16
    check(story, cramped.generate(**request(story, score_prompt=True)))


def test_after_preemption(cramped, story, check):
    """Short answers teach the scheduler to expect more of them, so it admits more than will fit."""
    for _ in range(20):
        cramped.generate(tokens={"ids": [9]}, sampling={"logit_bias": {2: 100}})
    prompts = [story[:30], story[30:60]]
    # With a stop id their lengths are unknown, but it is banned.
    fields = {"count": 30, "stopping": {}, "sampling": {"logit_bias": {2: -100}}}
    answers = [call.result() for call in [cramped.submit(**request(ids, **fields)) for ids in prompts]]
    assert sum(answer.usage.preemptions for answer in answers) > 0
    for ids, answer in zip(prompts, answers, strict=True):
        assert len(answer.token_ids) == 30
        check(ids, answer)
