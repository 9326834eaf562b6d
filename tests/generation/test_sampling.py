import pytest
from slotline.server.errors import StartupError
from slotline.server.generation.defaults import sampling_defaults
from slotline.server.generation.query import SamplingChoices
from slotline.server.generation.validation import resolve_sampling

WARM = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("config", "choices", "expected"),
    [
        ({}, {}, (0, 1, 0, 1)),
        (WARM, {}, (0, 1, 0, 1.1)),
        (WARM | {"do_sample": True}, {}, (0.6, 0.9, 20, 1.1)),
        (WARM | {"do_sample": True}, {"temperature": 0, "top_k": 0, "repetition_penalty": 1}, (0, 0.9, 0, 1)),
        ({"do_sample": True, "temperature": None, "top_k": -1}, {}, (1, 1, 0, 1)),
        ({"do_sample": True, "top_k": 64, "top_p": 0.95}, {}, (1, 0.95, 64, 1)),
        ({}, {"top_p": 0.5}, (1, 0.5, 0, 1)),
        ({}, {"top_k": 0}, (1, 1, 0, 1)),
        ({}, {"min_p": 0.1}, (1, 1, 0, 1)),
        ({}, {"seed": 0}, (1, 1, 0, 1)),
        ({}, {"temperature": 1e-40, "top_k": 2**32 - 1}, (0, 1, 0, 1)),
    ],
)
def test_defaults(config, choices, expected):
    found = resolve_sampling(SamplingChoices(**choices), sampling_defaults(config), {}, vocab_size=100)
    assert (found.temperature, found.top_p, found.top_k, found.repetition_penalty) == expected


@pytest.mark.parametrize("value", [0, "1.1", float("nan")])
def test_a_bad_default_stops_start_up(value):
    with pytest.raises(StartupError, match="generation setting repetition_penalty"):
        sampling_defaults({"repetition_penalty": value})
