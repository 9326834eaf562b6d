"""Scoring labels: the ends of one long prompt, and tokens however unlikely."""

import pytest
from slotline.client import Client

from tests.engine.test_memory import ids
from tests.models.tiny import tiny
from tests.serving import serve

from .helpers import refused


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_labels_share_their_prompt_and_have_transformers_logprobs(name):
    model, text, named = tiny(name), ids(0, 150), [400, 3, 77, 3]
    with serve(model.folder, "--device", "cpu", "--kv-slots", 999) as server, Client(server.target) as client:
        for nth, label in enumerate(([5, 6], [7], [8, 9, 10])):
            scored = client.generate(text + label, max_new_tokens=0, prompt_logprobs_start=150)
            expected = model.logprobs(text, label)[149:]
            assert [entry.token_id for entry in scored.prompt_logprobs] == label
            found = [entry.logprob for entry in scored.prompt_logprobs]
            assert found == pytest.approx(expected[range(len(label)), label].tolist(), abs=1e-4)
            assert scored.usage.cached_prompt_tokens >= (140 if nth else 0)

        (entry,) = client.generate(text, max_new_tokens=1, top_logprobs=2, logprob_token_ids=named).logprobs
        row = model.logprobs(text, [0])[-1]
        wanted = sorted({*named, *row.topk(2).indices.tolist()}, key=lambda token: -row[token])
        assert [one.token_id for one in entry.top] == wanted
        assert [one.logprob for one in entry.top] == pytest.approx(row[wanted].tolist(), abs=1e-4)

        for options, phrase in (
            ({"prompt_logprobs_start": 150}, "tokens are 0 to 149"),
            ({"logprob_token_ids": range(129)}, "the limit is 128"),
            ({"logprob_token_ids": [517]}, "token id 517"),
        ):
            with refused("INVALID_ARGUMENT", phrase):
                client.generate(text, **options)
