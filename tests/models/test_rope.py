import json

import pytest
import torch
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.errors import StartupError
from transformers import AutoModelForCausalLM

from tests.serving import serve

from .direct import ANSWER, PROMPT, assert_matches, edited_copy, load, logprobs
from .tiny import CONTEXT, Tiny, tiny

LENGTH = len(PROMPT) + len(ANSWER) - 1
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
LONGROPE = {"short_factor": [1 + i / 20 for i in range(30)], "long_factor": [2.0 + i for i in range(30)]}


def with_rotary(folder, name="llama", **settings):
    return edited_copy(tiny(name).folder, folder, drop=["rope_parameters"], **settings)


def oracle(folder):
    return Tiny(folder, AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        YARN,
        YARN | {"attention_factor": 0.8, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_scaling_matches_transformers(scaling, tmp_path):
    model = load(with_rotary(tmp_path, rope_scaling=scaling))
    assert_matches(model, oracle(tmp_path))
    assert (logprobs(model) - tiny("llama").logprobs(PROMPT, ANSWER)).abs().max() > 0.1


def test_yarn_multiplies_its_magnitude_by_attn_factor(tmp_path):
    """transformers does not read the key, so it is told the product: (1 + 0.1 ln 4) * 0.8782 is 1."""
    scaling = YARN | {"factor": 4.0}
    ours = with_rotary(tmp_path / "ours", rope_scaling=scaling | {"attn_factor": 0.8782})
    magnitude = Checkpoint.open(str(ours)).spec.layers[0].mixer.rotary.frequencies(1)[1]
    assert magnitude == pytest.approx(1, abs=1e-4)
    theirs = with_rotary(tmp_path / "theirs", rope_scaling=scaling | {"attention_factor": magnitude})
    assert_matches(load(ours), oracle(theirs))


@pytest.mark.parametrize(("trained", "limit"), [(32, LENGTH), (128, None)])
def test_dynamic_scaling_leaves_a_short_request_alone(trained, limit, tmp_path):
    with_rotary(tmp_path, rope_scaling={"type": "dynamic", "factor": 4.0}, max_position_embeddings=trained)
    assert load(tmp_path).dimensions.context_length == 4 * trained
    assert_matches(load(tmp_path, max_context=limit), oracle(tmp_path))


def longrope(folder, original, spelling="longrope"):
    scaling = {"type": spelling} | LONGROPE
    return with_rotary(
        folder,
        "phi3",
        rope_scaling=scaling,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=original,
    )


@pytest.mark.parametrize(("spelling", "original"), [("longrope", 32), ("su", 32), ("longrope", 128)])
def test_longrope_follows_the_length_of_the_request(spelling, original, tmp_path):
    ours, theirs = longrope(tmp_path / "ours", original, spelling), longrope(tmp_path / "theirs", original)
    assert_matches(load(ours), oracle(theirs))


def test_a_request_that_outgrows_the_short_table_is_computed_again(tmp_path):
    """The three prompts begin alike, so neither table's cached keys may serve the other."""
    model, prompts = oracle(longrope(tmp_path, original=32)), [PROMPT, PROMPT[:20], PROMPT[:28]]
    fields = {"max_new_tokens": 9, "stopping": {"ignore_eos": True}, "output": {"logprobs": True}}
    with serve(tmp_path, "--device", "cpu", "--dtype", "float32", "--kv-slots", 512) as server:
        calls = [server.submit(tokens={"ids": prompt}, **fields) for prompt in prompts]
        responses = [call.result() for call in calls]
    assert [response.usage.preemptions for response in responses] == [0, 0, 1]
    for prompt, response in zip(prompts, responses, strict=True):
        for count, found in enumerate(response.logprobs, start=1):
            expected = model.logprobs(prompt, response.token_ids[:count])[-1, found.token_id]
            assert found.logprob == pytest.approx(expected.item(), abs=1e-4)


def test_every_spelling_gives_the_same_logits(tmp_path):
    spellings = [
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    ]
    first, *others = (logprobs(load(with_rotary(tmp_path, **settings))) for settings in spellings)
    assert all(torch.equal(first, other) for other in others)
    assert_matches(load(tmp_path), oracle(tmp_path))


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 4 * CONTEXT),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, CONTEXT),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}, "max_sequence_length": 1000}, 1000),
    ],
)
def test_context_length(settings, length, tmp_path):
    assert load(with_rotary(tmp_path, **settings)).dimensions.context_length == length


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"type": "spiral", "factor": 2.0}, r"'spiral' is not supported.*yarn"),
        ({"type": "llama3", "factor": 2.0}, "low_freq_factor"),
        ({"type": "linear"}, "factor"),
    ],
)
def test_bad_scaling_is_refused(scaling, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        Checkpoint.open(str(with_rotary(tmp_path, rope_scaling=scaling)))


@pytest.mark.parametrize("key", ["type", "rope_type"])
@pytest.mark.parametrize("name", ["qwen3", "gpt-neox", "gemma3", "gemma3-multimodal"])
def test_scaling_added_to_saved_parameters_keeps_them(name, key, tmp_path):
    def rotary(folder):
        return Checkpoint.open(str(folder)).spec.layers[-1].mixer.rotary

    file = edited_copy(tiny(name).folder, tmp_path) / "config.json"
    config = json.loads(file.read_text())
    text = config.get("text_config", config)
    saved = text["rope_parameters"].get("full_attention", text["rope_parameters"])
    saved |= {"rope_theta": 1e6, "partial_rotary_factor": 0.5}
    text["rope_scaling"] = {key: "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT}
    file.write_text(json.dumps(config))
    found = rotary(tmp_path)
    assert (found.kind, found.factor, found.theta, found.size) == ("yarn", 4, 1e6, 40)
