"""Sampling fields reach the engine, and one request's choices never touch another's."""

import pytest
from slotline.v1 import inference_pb2 as pb

from tests.e2e.helpers import ENDLESS

REQUEST = ENDLESS | {"max_new_tokens": 12}


def together(server, samplings):
    calls = [server.submit(sampling=sampling, **REQUEST) for sampling in samplings]
    return [call.result() for call in calls]


def test_tiny_temperatures_and_narrow_filters_are_greedy(bare):
    choices = [{"temperature": t} for t in (0, 1e-4, 1e-40)] + [{"top_k": 1}, {"top_p": 1e-40}, {"min_p": 1}]
    greedy, *others = together(bare, [{}, *choices])
    assert all(other.token_ids == greedy.token_ids for other in others)
    assert not greedy.HasField("seed")


def test_a_huge_top_k_is_off(bare):
    clamped, off = together(bare, [{"top_k": 2**32 - 1, "seed": 1}, {"seed": 1}])
    assert clamped.token_ids == off.token_ids


def test_extreme_finite_values_are_served(bare):
    names = ("presence_penalty", "frequency_penalty")
    extremes = [{name: value} for name in names for value in (3e38, -3e38)]
    extremes += [{"repetition_penalty": value} for value in (3e38, 1e-44)] + [{"temperature": 3e38}]
    extremes += [{"temperature": 2e-5, "repetition_penalty": 1e-44, "logit_bias": {9: 3e38, 8: -3e38}}]
    extremes += [{"temperature": 2e-5, "logit_bias": {9: 3e38}}]
    answers = together(bare, extremes)
    assert all(answer.finish_reason == pb.FINISH_REASON_LENGTH for answer in answers)
    assert len(set(answers[0].token_ids)) == 12
    assert len(set(answers[1].token_ids)) == 1
    assert set(answers[-1].token_ids) == {9}


@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(bare, seed):
    (alone,) = together(bare, [{"seed": seed}])
    batch = together(bare, [{"temperature": 1}, {"seed": seed}, {"temperature": 1}, {"seed": seed ^ 1}])
    assert (alone.HasField("seed"), alone.seed) == (True, seed)
    assert [answer.token_ids == alone.token_ids for answer in batch] == [False, True, False, False]


def test_the_servers_seed_repeats_the_answer(bare):
    (first,) = together(bare, [{"temperature": 1}])
    assert first.seed < 2**53
    assert together(bare, [{"seed": first.seed}])[0].token_ids == first.token_ids


def test_logprobs_are_the_models_own(bare):
    request = ENDLESS | {"max_new_tokens": 1, "output": {"top_logprobs": 5}}
    top = bare.generate(**request).logprobs[0].top
    sampling = {"temperature": 0.3, "repetition_penalty": 2, "logit_bias": {top[4].token_id: 100}}
    (entry,) = bare.generate(sampling=sampling, **request).logprobs
    assert entry.token_id == top[4].token_id
    assert entry.logprob == pytest.approx(top[4].logprob, abs=1e-5)
    assert [other.token_id for other in entry.top] == [other.token_id for other in top]
