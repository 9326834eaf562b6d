"""The reference samples the distribution that transformers' processors define, and the kernel matches it."""

import numpy as np
import pytest
import torch
from slotline.server.kernels import reference
from slotline.server.kernels.interface import GENERATED, IN_PROMPT, IS_STOP, SAMPLING_PARAMS, RowState
from transformers.generation import logits_process as hf


def make_params(count, **fields):
    params = np.zeros(count, SAMPLING_PARAMS)
    params["row"] = params["position"] = np.arange(count)
    for name, value in ({"top_p": 1, "repetition_penalty": 1} | fields).items():
        params[name] = value
    return torch.from_numpy(params.view(np.int32).reshape(count, -1))


def make_state(rows, vocab):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    return RowState(
        zeros(1), zeros(rows), zeros(rows, vocab), torch.zeros(rows, vocab), zeros(rows, -(-vocab // 32))
    )


def moved(state, device):
    return RowState(*(tensor.to(device, copy=True) for tensor in vars(state).values()))


@pytest.mark.parametrize("varied", ["position", "seed_low", "seed_high"])
@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [hf.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [hf.TopPLogitsWarper(0.7)]),
        (
            {"top_k": 6, "top_p": 0.8, "min_p": 0.05},
            [hf.TopKLogitsWarper(6), hf.TopPLogitsWarper(0.8), hf.MinPLogitsWarper(0.05)],
        ),
        ({"min_p": 0.3}, [hf.MinPLogitsWarper(0.3)]),
    ],
)
def test_sampled_frequencies(fields, warpers, varied):
    count, logits = 20_000, torch.randn(1, 24, generator=torch.Generator().manual_seed(1))
    expected = hf.LogitsProcessorList([hf.TemperatureLogitsWarper(0.8), *warpers])(None, logits).softmax(-1)[
        0
    ]
    params = make_params(count, temperature=0.8, **fields, **{"position": 0, varied: np.arange(count)})
    tokens = reference.sample(logits.expand(count, -1), params, make_state(count, 24))
    seen = torch.bincount(tokens, minlength=24) / count
    assert ((seen - expected).abs() <= 4.5 * (expected * (1 - expected) / count).sqrt()).all()


@pytest.mark.parametrize(
    ("marks", "fields", "winner"),
    [
        (IN_PROMPT, {"repetition_penalty": 1.6}, 1),
        (IN_PROMPT, {"repetition_penalty": 1.4}, 0),
        (IN_PROMPT, {"presence_penalty": 9, "frequency_penalty": 9}, 0),
        (GENERATED, {"repetition_penalty": 1.6}, 1),
        (3 * GENERATED, {"presence_penalty": 0.9}, 0),
        (3 * GENERATED, {"presence_penalty": 1.1}, 1),
        (3 * GENERATED, {"frequency_penalty": 0.4}, 1),
        (IS_STOP, {}, 0),
        (IS_STOP, {"hide_stops": 1}, 1),
    ],
)
def test_what_each_penalty_counts(marks, fields, winner):
    state = make_state(1, 3)
    state.history[0, 0] = marks
    assert reference.sample(
        torch.tensor([[3.0, 2.0, 0.0]]), make_params(1, penalized=1, **fields), state
    ).tolist() == [winner]


def test_the_kernel_chooses_as_its_reference_does(gpu, target):
    count, vocab = (24, 4203) if target.device == "cpu" else (200, 50257)
    random = np.random.default_rng(0)

    def choose(*options):
        return random.choice(options, count)

    params = make_params(
        count, row=random.permutation(count), penalized=choose(0, 1), hide_stops=choose(0, 1),
        masked=choose(0, 0, 1),
        seed_low=random.integers(2**32, size=count), seed_high=choose(0, 2**32 - 1),
        temperature=choose(0, 1e-4, 0.7, 1, 2, 2), top_k=choose(0, 0, 1, 7, 900), top_p=choose(1, 0.9, 0.3),
        min_p=choose(0, 0, 0.1), repetition_penalty=choose(1, 1.3, 0.8), presence_penalty=choose(0, 0.5),
        frequency_penalty=choose(0, -0.2),
    )  # fmt: skip
    reference_state = make_state(count, vocab)
    reference_state.history.random_(0, 4 * GENERATED)
    reference_state.bias.normal_()
    reference_state.masks.random_(-(2**31), 2**31 - 1)
    state, logits = moved(reference_state, target.device), target.random(count, vocab, scale=2)
    before = logits.clone()
    expected = reference.sample(logits.cpu(), params, reference_state)
    assert gpu.sample(logits, params.to(target.device), state).tolist() == expected.tolist()
    assert torch.equal(state.last_tokens.cpu(), reference_state.last_tokens)
    assert torch.equal(state.history.cpu(), reference_state.history)
    assert torch.equal(logits, before)


@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "top_p": 0.5, "top_k": 3, "penalized": 1}])
def test_a_row_without_a_usable_token_says_so(gpu, target, fields):
    logits = target.random(3, 50)
    logits[0, 7] = torch.nan
    logits[2, 9] = 100
    params, state = make_params(3, masked=[0, 1, 0], **fields), make_state(3, 50)
    assert gpu.sample(logits, params.to(target.device), moved(state, target.device)).tolist() == [-1, -1, 9]
    assert reference.sample(logits.cpu(), params, state).tolist() == [-1, -1, 9]


def test_extreme_penalties_still_give_a_token(gpu, target):
    params = make_params(
        2,
        penalized=1,
        temperature=[0, 1e6],
        repetition_penalty=1e-38,
        frequency_penalty=[3e38, -3e38],
        top_p=0.5,
    )
    state = make_state(2, 50)
    state.history.fill_(5 * GENERATED)
    logits = target.random(2, 50, scale=10)
    assert gpu.sample(logits, params.to(target.device), moved(state, target.device)).min() >= 0
    assert reference.sample(logits.cpu(), params, state).min() >= 0
