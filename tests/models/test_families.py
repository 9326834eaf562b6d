"""Every family's logprobs, through a real server, against transformers."""

import random

import pytest
import torch
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.models.families import FAMILIES
from slotline.v1.tokenizer_pb2 import TokenizeRequest
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.serving import serve

from .tiny import CPU_ONLY, NAMES, VOCABULARY, Tiny, tiny


def converse(server, encoder_decoder):
    """Returns (prompt, response) pairs that took chunked prefill, mixed batches, decoding and a cache hit."""
    rng = random.Random(0)
    prompts = [[rng.randrange(3, VOCABULARY) for _ in range(n)] for n in (121, 1, 70, 17, 33, 95)]

    def submit(prompt, new_tokens, score_prompt):
        return server.submit(
            tokens={"ids": prompt},
            max_new_tokens=new_tokens,
            sampling={"temperature": 1, "seed": len(prompt)},
            stopping={"ignore_eos": True},
            output={"logprobs": True, "top_logprobs": 4, "prompt_logprobs": score_prompt},
        )

    # More requests than rows, ending at different times: the later prompts share steps with others' decoding.
    calls = [submit(prompt, 20 + 6 * i, not encoder_decoder) for i, prompt in enumerate(prompts)]
    responses = [call.result() for call in calls]
    # With windows or states, the first to branch off only leaves the snapshot from which the second starts.
    for branch in (prompts[3], prompts[4]):
        prompts.append(prompts[0][:80] + branch)
        responses.append(submit(prompts[-1], 15, False).result())
    assert responses[-1].usage.cached_prompt_tokens == (0 if encoder_decoder else 80)
    assert [len(response.logprobs) for response in responses] == [20, 26, 32, 38, 44, 50, 15, 15]
    server.wait_until_idle()
    return list(zip(prompts, responses, strict=True))


def serve_and_converse(model, device, dtype):
    # An encoder reads its prompt in one step. A decoder's prompts are cut into several.
    step_tokens = 128 if model.encoder_decoder else 32
    flags = ("--kv-slots", 1024, "--max-running", 4, "--step-tokens", step_tokens)
    with serve(model.folder, "--device", device, "--dtype", dtype, *flags) as server:
        return converse(server, model.encoder_decoder)


def reported(response):
    """(rows from the end, token, logprob) of every logprob in a response."""
    entries = reversed([*response.prompt_logprobs, *response.logprobs])
    return [
        (-1 - i, one.token_id, one.logprob) for i, entry in enumerate(entries) for one in (entry, *entry.top)
    ]


def served_logprobs(exchanges):
    return torch.tensor([logprob for _, response in exchanges for _, _, logprob in reported(response)])


def oracle_logprobs(exchanges, model):
    found = []
    for prompt, response in exchanges:
        rows, tokens, _ = zip(*reported(response), strict=True)
        found.append(model.logprobs(prompt, list(response.token_ids))[list(rows), list(tokens)])
    return torch.cat(found)


def error_ratio(exchanges, exact, rounded):
    """The server's mean logprob error, over that of transformers in the same dtype."""
    truth = oracle_logprobs(exchanges, exact)
    ours = (served_logprobs(exchanges) - truth).abs().mean()
    theirs = (oracle_logprobs(exchanges, rounded) - truth).abs().mean()
    print(f"mean error {ours:.4f}, {ours / theirs:.2f} times transformers', of {len(truth)} logprobs")
    return ours / theirs


def test_every_model_type_has_a_tiny_checkpoint():
    configs = [Checkpoint.open(str(tiny(name).folder)).config for name in NAMES]
    assert {one.model_type for config in configs for one in (config, config.get_text_config())} == set(
        FAMILIES
    ) - {"bert", "roberta", "xlm-roberta"}  # e2e/test_pooling.py has the encoders


@pytest.mark.parametrize("name", NAMES)
def test_float32_matches_transformers(name):
    exchanges = serve_and_converse(tiny(name), "cpu", "float32")
    torch.testing.assert_close(
        served_logprobs(exchanges), oracle_logprobs(exchanges, tiny(name)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *[pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in NAMES if name not in CPU_ONLY],
        *[(name, "cpu") for name in ("llama", "gemma2", "qwen3-moe", "bloom", "flan-t5")],
    ],
)
def test_bfloat16_is_as_accurate_as_transformers(name, device):
    model = tiny(name)
    exchanges = serve_and_converse(model, device, "bfloat16")
    assert error_ratio(exchanges, exact=model, rounded=model.cast(torch.bfloat16)) <= 1.5


def serve_published(name, kind):
    model = Tiny(name, kind.from_pretrained(name, dtype=torch.float32))
    # The second is longer than GPT-Neo's window and than T5's farthest bucket.
    texts = ["translate English to German: The house is small.", "summarize: " + "The tide came in. " * 56]
    output = {"logprobs": True, "top_logprobs": 4, "prompt_logprobs": not model.encoder_decoder}
    with serve(name, "--device", "cpu", "--dtype", "float32", "--kv-slots", 1024) as server:
        prompts = [list(server.tokenizer.Tokenize(TokenizeRequest(prompt=text)).token_ids) for text in texts]
        calls = [server.submit(prompt=text, max_new_tokens=8, output=output) for text in texts]
        assert len(prompts[1]) > 256
        return model, [(prompt, call.result()) for prompt, call in zip(prompts, calls, strict=True)]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilgpt2", AutoModelForCausalLM),
        ("EleutherAI/gpt-neo-125m", AutoModelForCausalLM),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM),
        ("google/flan-t5-small", AutoModelForSeq2SeqLM),
    ],
)
def test_published_checkpoint_matches_transformers(name, kind):
    model, exchanges = serve_published(name, kind)
    torch.testing.assert_close(
        served_logprobs(exchanges), oracle_logprobs(exchanges, model), atol=1e-3, rtol=0
    )


def test_published_pythia_is_as_accurate_as_transformers():
    # Its activations are so large that transformers' own float32 is off by 0.003, so float64 is the judge.
    model, exchanges = serve_published("EleutherAI/pythia-70m", AutoModelForCausalLM)
    assert error_ratio(exchanges, exact=model.cast(torch.float64), rounded=model) <= 1.5


def test_flan_t5_translates_with_no_flags():
    with serve("google/flan-t5-small") as server:
        response = server.generate(prompt="translate English to German: The house is small.")
    assert response.text.strip() == "Das Haus ist kleine."  # as transformers has it
